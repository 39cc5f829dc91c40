# shellcheck shell=bash
# Functions that install the tools of the client tests and the linters. Source it from the repository's root.

# need COMMAND:PACKAGE...   installs the Debian package of each command that is missing
need() {
  local pair packages=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  for pair; do
    command -v "${pair%%:*}" >/dev/null || packages+=("${pair#*:}")
  done
  ((${#packages[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Install these first: ${packages[*]}" >&2
    return 1
  fi
  echo "Installing ${packages[*]}" >&2
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install -y --no-install-recommends "${packages[@]}" >/dev/null
}

need_compilers() {
  need javac:default-jdk-headless mvn:maven go:golang-go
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
