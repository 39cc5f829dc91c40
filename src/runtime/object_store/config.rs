//! Says where an object store is, and how to reach it.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{DirBuilder, File};
use std::marker::PhantomData;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{TypedValueParser, ValueParserFactory};
use clap::error::ErrorKind;

use crate::protocol::wire::Secret;
use crate::runtime::host_error::{HostError, failed_to};

const NO_LOGIN: &str = "the URL must not hold credentials; give them in files or in AWS_ACCESS_KEY_ID and \
    AWS_SECRET_ACCESS_KEY";

/// The place of a store's objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreUrl {
    /// `s3://bucket/prefix`. The prefix may be empty, and has no slash at either end.
    S3 { bucket: String, prefix: String },
    /// `file:///directory`
    Directory(PathBuf),
}

impl FromStr for StoreUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let check_path = |path| {
            let path = object_store::path::Path::parse(path);
            path.map(String::from)
                .map_err(|_| "a part of the path is empty, is . or .., or holds a control character")
        };
        match text.trim().split_once("://") {
            Some(("s3", rest)) if rest.contains('@') => Err(NO_LOGIN),
            Some(("s3", rest)) if rest.contains('?') => {
                Err("the URL takes no options; give them as --object-store-* flags")
            }
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
                if !bucket.starts_with(char::is_alphanumeric) || !bucket.chars().all(is_allowed) {
                    return Err(
                        "expected a bucket's name after s3://; a server's address goes in --object-store-endpoint",
                    );
                }
                Ok(Self::S3 {
                    bucket: bucket.to_owned(),
                    prefix: check_path(prefix)?,
                })
            }
            Some(("file", path)) if path.starts_with('/') => match check_path(path)? {
                path if path.is_empty() => Err("expected a directory after file:///"),
                path => Ok(Self::Directory(Path::new("/").join(path))),
            },
            Some(("file", _)) => {
                Err("the directory must be absolute, with three slashes as in file:///mnt/raudal")
            }
            _ => Err("expected s3://BUCKET/PREFIX or file:///DIRECTORY"),
        }
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(f, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
            Self::Directory(dir) => write!(f, "file://{}", dir.display()),
        }
    }
}

impl StoreUrl {
    /// Durably creates the directory of a `file://` store if it is missing. No request does that, because a directory
    /// that vanishes while the store is in use is an outage, and must not look like an empty store.
    pub fn create_directory(&self) -> Result<(), HostError> {
        let Self::Directory(dir) = self else {
            return Ok(());
        };
        let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.exists()).collect();
        let mut parents = missing.into_iter().filter_map(Path::parent);
        (DirBuilder::new().recursive(true).mode(0o700).create(dir))
            .and_then(|()| parents.try_for_each(|parent| File::open(parent)?.sync_all()))
            .map_err(failed_to(format!("create {self}")))
    }
}

/// The address of an S3 server other than Amazon's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint(pub(super) reqwest::Url);

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = reqwest::Url::parse(text).ok().filter(|url| {
            ["http", "https"].contains(&url.scheme()) && url.query().is_none() && url.fragment().is_none()
        });
        match url {
            _ if text.contains('@') => Err(NO_LOGIN),
            Some(url) => Ok(Self(url)),
            None => Err("expected https://HOST[:PORT] or http://HOST[:PORT]"),
        }
    }
}

/// Parses a flag's value. Unlike clap's own parser, it does not repeat a rejected value, which may hold a secret key.
#[derive(Clone)]
pub struct UrlParser<T>(PhantomData<T>);

impl<T: FromStr<Err = &'static str> + Clone + Send + Sync + 'static> TypedValueParser for UrlParser<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &clap::Command,
        flag: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        let text = value.to_str().ok_or("it is not UTF-8");
        text.and_then(str::parse).map_err(|reason| {
            let flag = flag.map(ToString::to_string).unwrap_or_default();
            let message = format!("invalid value for '{flag}': {reason}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message).with_cmd(command)
        })
    }
}

impl ValueParserFactory for StoreUrl {
    type Parser = UrlParser<Self>;

    fn value_parser() -> Self::Parser {
        UrlParser(PhantomData)
    }
}

impl ValueParserFactory for Endpoint {
    type Parser = UrlParser<Self>;

    fn value_parser() -> Self::Parser {
        UrlParser(PhantomData)
    }
}

/// What the requests to an S3 server are signed with.
#[derive(Clone, Debug)]
pub enum Credentials {
    Keys {
        access_key: Secret,
        secret_key: Secret,
        session_token: Option<Secret>,
    },
    /// The temporary keys of the pod's, container's or machine's role, which the cloud's metadata service hands out.
    CloudRole,
}

/// How to reach an S3 server.
#[derive(Clone, Debug)]
pub struct S3Access {
    pub endpoint: Option<Endpoint>,
    pub region: String,
    /// Whether the bucket's name goes in the path of a request, as opposed to its host name.
    pub is_path_style: bool,
    pub credentials: Credentials,
    /// Authorities in PEM that are trusted besides the system's.
    pub authorities_pem: Vec<u8>,
}

/// Everything that is needed to start a [`super::StoreClient`].
#[derive(Clone, Debug)]
pub struct StoreConfig {
    pub url: StoreUrl,
    /// An `s3://` URL needs this.
    pub s3: Option<S3Access>,
    /// The longest that one attempt may take. A call with all its attempts may take twice as long.
    pub timeout: Duration,
}

impl StoreConfig {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

    /// Returns the configuration of a `file://` store.
    pub fn directory(dir: impl Into<PathBuf>) -> Self {
        Self {
            url: StoreUrl::Directory(dir.into()),
            s3: None,
            timeout: Self::DEFAULT_TIMEOUT,
        }
    }
}
