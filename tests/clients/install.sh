# shellcheck shell=bash
# Functions that install the tools of the client tests and the linters. Source it from the repository's root.

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# prepare_apt PACKAGE...   fetches the lists, or fails on a system without apt
prepare_apt() {
  if ! command -v apt-get >/dev/null; then
    echo "Install these first: $*" >&2
    return 1
  fi
  echo "Installing $*" >&2
  as_root apt-get -qq update
}

# need COMMAND:PACKAGE...   installs the Debian package of each command that is missing
need() {
  local pair packages=()
  for pair; do
    command -v "${pair%%:*}" >/dev/null || packages+=("${pair#*:}")
  done
  ((${#packages[@]})) || return 0
  prepare_apt "${packages[@]}" || return
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "${packages[@]}" >/dev/null
}

# Puts Prometheus and promtool on the PATH. Installing the package would start a service, so it is only unpacked.
use_prometheus() {
  local root=$PWD/target/prometheus
  PATH=$PATH:$root/usr/bin
  command -v prometheus >/dev/null && command -v promtool >/dev/null && return
  prepare_apt prometheus || return
  rm -rf "$root" "$root.partial"
  mkdir -p "$root.partial"
  (
    cd "$root.partial" || exit
    # Some releases have promtool as a package of its own.
    apt-get -qq download prometheus
    ! apt-cache show promtool >/dev/null 2>&1 || apt-get -qq download promtool
    for package in *.deb; do
      dpkg-deb --extract "$package" .
      rm "$package"
    done
  )
  mv "$root.partial" "$root"
}

need_compilers() {
  need javac:default-jdk-headless mvn:maven go:golang-go
  use_recent_go
}

# Puts the Go release that the modules ask for first on the PATH, if the installed one is older. Any Go can download a
# release as a module, with its checksum verified, though only those from 1.21 on would do so by themselves.
use_recent_go() {
  local wanted installed
  wanted=$(sed -n 's/^go /go/p' tests/clients/*/go.mod | sort -V | tail -n 1)
  installed=$(GOTOOLCHAIN=local go env GOVERSION)
  printf '%s\n' "$wanted" "$installed" | sort -VC && return

  local root=$PWD/target/$wanted module
  if [[ ! -d $root ]]; then
    echo "Installing $wanted" >&2
    module=golang.org/toolchain@v0.0.1-$wanted.$(go env GOHOSTOS)-$(go env GOHOSTARCH)
    go mod download "$module"
    mkdir -p target
    rm -rf "$root.partial"
    cp -r --no-preserve=mode "$(go env GOMODCACHE)/$module" "$root.partial"
    # A module holds no executable bits, and no go.mod but its own.
    chmod -R +x "$root.partial"/{bin,pkg/tool}
    find "$root.partial" -name _go.mod -execdir cp _go.mod go.mod ';'
    mv "$root.partial" "$root"
  fi
  export GOROOT=$root
  PATH=$root/bin:$PATH
}

# Exports RAUDAL_BIN. If it names no binary yet, builds the release one.
use_raudal() {
  if [[ -z ${RAUDAL_BIN:-} ]]; then
    cargo build --release --locked
    RAUDAL_BIN=$(realpath "${CARGO_TARGET_DIR:-target}/release/raudal")
  fi
  export RAUDAL_BIN
}

# Exports RAUDAL_FORMAT_1_BIN. If it names no binary yet, builds the last commit with data format 1, once.
use_format_1_raudal() {
  local commit=b3b296c target
  if [[ -z ${RAUDAL_FORMAT_1_BIN:-} ]]; then
    target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
    RAUDAL_FORMAT_1_BIN=$target/raudal-$commit
    [[ -x $RAUDAL_FORMAT_1_BIN ]] || build_commit "$commit" "$target"
  fi
  export RAUDAL_FORMAT_1_BIN
}

# build_commit COMMIT TARGET_DIR   builds TARGET_DIR/raudal-COMMIT, with the dependencies that `cargo test` left there
build_commit() {
  local commit=$1 target=$2
  local name=raudal-$commit
  local source=$target/$name-source
  if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
    echo "The upgrade tests need commit $commit. Run \`git fetch --unshallow\`, or set RAUDAL_FORMAT_1_BIN." >&2
    return 1
  fi
  echo "Building $name" >&2
  rm -rf "$source"
  mkdir -p "$source"
  git archive "$commit" | tar -x -C "$source"
  # Under its own name the package would replace the working tree's build products.
  sed -i "s/^name = \"raudal\"$/name = \"$name\"/" "$source"/Cargo.{toml,lock}
  # An example gets the same features of each dependency as the tests do, so none is compiled again.
  cat >>"$source/Cargo.toml" <<EOF

[lib]
name = "raudal"

[[example]]
name = "$name"
path = "src/example.rs"

[profile.dev.package.$name]
debug = false
incremental = false
EOF
  mv "$source"/src/{main,example}.rs
  cargo build --locked --manifest-path "$source/Cargo.toml" --target-dir "$target" --example "$name"
  mv "$target/debug/examples/$name" "$target/$name"
  rm -rf "$source"
}

# use_conda NAME PACKAGE...   fills target/NAME from conda-forge, once, and puts it first on the PATH
use_conda() {
  local prefix=$PWD/target/$1
  shift
  [[ -d $prefix/bin ]] || micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$@"
  PATH=$prefix/bin:$PATH
}

# use_venv NAME PIP_ARG...   fills the Python environment target/venv-NAME and puts it first on the PATH
use_venv() {
  local venv=$PWD/target/venv-$1
  shift
  need python3:python3
  # Debian ships Python without the part that seeds an environment.
  python3 -c 'import ensurepip' 2>/dev/null || need ensurepip:python3-venv
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"
  PATH=$venv/bin:$PATH
}

# exec_with_own_mounts MODULE [ARG]...   runs a Python module of the client tests as root, in place of this shell
# Its mounts are private, so the kernel removes them and frees their loop devices however the module ends.
exec_with_own_mounts() {
  local become_root=()
  ((EUID == 0)) || become_root=(sudo)
  if ! "${become_root[@]}" unshare --mount losetup --find >/dev/null; then
    echo "${0##*/}: this needs root, directly or through sudo, and a kernel that lets root mount loop devices" >&2
    return 1
  fi
  cd tests/clients || return
  # Without -B, Python would leave caches that belong to root in the repository.
  exec "${become_root[@]}" env PATH="$PATH" RAUDAL_BIN="$RAUDAL_BIN" TMPDIR="${TMPDIR:-/tmp}" \
    unshare --mount python -B -m "$@"
}
