//! The flags that say how to reach an object store, which `raudal serve` and `raudal backup` share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use clap::builder::BoolishValueParser;

use super::{password, variables};
use crate::config::Variables;
use crate::protocol::wire::Secret;
use crate::runtime::object_store::{Credentials, Endpoint, S3Access, StoreConfig, StoreUrl};
use crate::util::bounded;

pub const HEADING: &str = "Object store";
const MAX_AUTHORITIES_BYTES: usize = 4 << 20;
const DEFAULT_REGION: &str = "us-east-1";
const ACCESS_KEY: &str = "AWS_ACCESS_KEY_ID";
const SECRET_KEY: &str = "AWS_SECRET_ACCESS_KEY";
const SESSION_TOKEN: &str = "AWS_SESSION_TOKEN";

#[derive(Args, Clone, Default, PartialEq)]
pub struct ObjectStoreFlags {
    /// The S3 server, such as https://minio.example:9000 [default: AWS_ENDPOINT_URL_S3 or AWS_ENDPOINT_URL, else Amazon S3]
    #[arg(long, value_name = "URL", env = "RAUDAL_OBJECT_STORE_ENDPOINT", hide_env_values = true, help_heading = HEADING)]
    object_store_endpoint: Option<Endpoint>,
    /// The bucket's region [default: AWS_REGION or AWS_DEFAULT_REGION, else us-east-1]
    #[arg(long, value_name = "NAME", env = "RAUDAL_OBJECT_STORE_REGION", help_heading = HEADING)]
    object_store_region: Option<String>,
    /// Name the bucket in a request's path, not in its host name [default: true with an endpoint or a dot in the name]
    #[arg(long, value_name = "true|false", env = "RAUDAL_OBJECT_STORE_PATH_STYLE", help_heading = HEADING)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true, num_args = 0..=1, default_missing_value = "true")]
    object_store_path_style: Option<bool>,
    /// A file with the access key's id [default: AWS_ACCESS_KEY_ID]
    #[arg(long, value_name = "FILE", env = "RAUDAL_OBJECT_STORE_ACCESS_KEY_FILE", help_heading = HEADING)]
    object_store_access_key_file: Option<PathBuf>,
    /// A file with the secret key [default: AWS_SECRET_ACCESS_KEY, and AWS_SESSION_TOKEN if it is set]
    #[arg(long, value_name = "FILE", env = "RAUDAL_OBJECT_STORE_SECRET_KEY_FILE", help_heading = HEADING)]
    object_store_secret_key_file: Option<PathBuf>,
    /// In place of keys, use the IAM role of the pod, container or machine, and so ask the cloud's metadata service
    #[arg(long, env = "RAUDAL_OBJECT_STORE_CLOUD_ROLE", value_parser = BoolishValueParser::new(), help_heading = HEADING)]
    object_store_cloud_role: bool,
    /// Authorities in PEM that may have signed the S3 server's certificate, besides the system's
    #[arg(long, value_name = "FILE", env = "RAUDAL_OBJECT_STORE_CA", help_heading = HEADING)]
    object_store_ca: Option<PathBuf>,
    /// How long one attempt at a request may take. With its retries, it may take twice that [default: 60000]
    #[arg(long, value_name = "MS", env = "RAUDAL_OBJECT_STORE_TIMEOUT_MS", help_heading = HEADING)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    object_store_timeout_ms: Option<u32>,
}

/// Returns the first of `names` that is set to more than white space, with its value.
fn first_set<'a>(variables: &'a Variables, names: &[&'static str]) -> Option<(&'static str, &'a str)> {
    let mut values = names
        .iter()
        .filter_map(|name| Some((*name, variables.get(*name)?.trim())));
    values.find(|(_, value)| !value.is_empty())
}

/// Returns the key in `file`, or else in `variable`.
fn read_key(
    file: Option<&Path>,
    variable: &'static str,
    variables: &Variables,
) -> Result<Option<Secret>, String> {
    let (source, key) = match (file, first_set(variables, &[variable])) {
        (Some(path), _) => {
            let line = std::fs::File::open(path).and_then(password::read_single_line);
            let line = line.map_err(|error| format!("cannot read the key in {}: {error}", path.display()))?;
            (path.display().to_string(), line.trim().to_owned())
        }
        (None, Some((_, key))) => (variable.to_owned(), key.to_owned()),
        (None, None) => return Ok(None),
    };
    if key.is_empty() || key.contains(char::is_control) {
        return Err(format!(
            "the key in {source} is empty or holds a control character"
        ));
    }
    Ok(Some(Secret(key.into())))
}

impl ObjectStoreFlags {
    pub fn is_any_given(&self) -> bool {
        *self != Self::default()
    }

    /// Returns the configuration for `url`, from the flags, their files and the AWS variables. It sends no request.
    pub fn config(&self, url: StoreUrl) -> Result<StoreConfig, String> {
        let s3 = match &url {
            StoreUrl::S3 { bucket, .. } => Some(self.s3_access(bucket, &variables::read())?),
            StoreUrl::Directory(_) => None,
        };
        let timeout = self
            .object_store_timeout_ms
            .map(|ms| Duration::from_millis(ms.into()));
        Ok(StoreConfig {
            url,
            s3,
            timeout: timeout.unwrap_or(StoreConfig::DEFAULT_TIMEOUT),
        })
    }

    fn s3_access(&self, bucket: &str, variables: &Variables) -> Result<S3Access, String> {
        let endpoint_variable = first_set(variables, &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]);
        let endpoint = match (self.object_store_endpoint.clone(), endpoint_variable) {
            (None, Some((name, url))) => Some(
                url.parse()
                    .map_err(|reason| format!("invalid {name}: {reason}"))?,
            ),
            (flag, _) => flag,
        };
        let region_variable = first_set(variables, &["AWS_REGION", "AWS_DEFAULT_REGION"]);
        let region = (self.object_store_region.as_deref().map(str::trim))
            .or(region_variable.map(|(_, region)| region))
            .unwrap_or(DEFAULT_REGION);
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        if region.is_empty() || !region.chars().all(is_allowed) {
            return Err(format!(
                "the object store's region must be a name such as {DEFAULT_REGION}, not {region:?}"
            ));
        }
        Ok(S3Access {
            // Amazon's certificate does not cover a host name that begins with a dotted bucket.
            is_path_style: (self.object_store_path_style)
                .unwrap_or(endpoint.is_some() || bucket.contains('.')),
            endpoint,
            region: region.to_owned(),
            credentials: self.credentials(variables)?,
            authorities_pem: self.authorities_pem()?,
        })
    }

    fn authorities_pem(&self) -> Result<Vec<u8>, String> {
        let Some(path) = &self.object_store_ca else {
            return Ok(Vec::new());
        };
        let unusable = |reason: &dyn std::fmt::Display| {
            format!("cannot use the authorities in {}: {reason}", path.display())
        };
        let bytes = bounded::read_file(path, MAX_AUTHORITIES_BYTES).map_err(|error| unusable(&error))?;
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        let pem: String = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
        if !pem.contains("-----BEGIN CERTIFICATE-----") {
            return Err(unusable(&"it holds no certificate in PEM"));
        }
        Ok(pem.into())
    }

    fn credentials(&self, variables: &Variables) -> Result<Credentials, String> {
        let access_key_file = self.object_store_access_key_file.as_deref();
        let secret_key_file = self.object_store_secret_key_file.as_deref();
        if self.object_store_cloud_role {
            return match access_key_file.or(secret_key_file) {
                Some(_) => Err("--object-store-cloud-role cannot be combined with files of keys".to_owned()),
                None => Ok(Credentials::CloudRole),
            };
        }
        let missing = |what, flag, variable| {
            format!(
                "the object store needs {what}: give {flag} or {variable}, or use --object-store-cloud-role"
            )
        };
        Ok(Credentials::Keys {
            access_key: read_key(access_key_file, ACCESS_KEY, variables)?
                .ok_or_else(|| missing("an access key", "--object-store-access-key-file", ACCESS_KEY))?,
            secret_key: read_key(secret_key_file, SECRET_KEY, variables)?
                .ok_or_else(|| missing("a secret key", "--object-store-secret-key-file", SECRET_KEY))?,
            // The token belongs to the variables' keys, and would make the server refuse those of the files.
            session_token: read_key(None, SESSION_TOKEN, variables)?.filter(|_| secret_key_file.is_none()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(flags: &ObjectStoreFlags, variables: &[(&str, &str)]) -> Result<S3Access, String> {
        let variables = variables
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()));
        flags.s3_access("bucket", &variables.collect())
    }

    #[test]
    fn without_keys_there_is_an_error_and_no_request_to_the_cloud() {
        let flags = ObjectStoreFlags::default();
        assert!(access(&flags, &[]).unwrap_err().contains(ACCESS_KEY));
        let error = access(&flags, &[(ACCESS_KEY, "id"), (SECRET_KEY, " ")]).unwrap_err();
        assert!(error.contains(SECRET_KEY));
    }

    #[test]
    fn the_aws_variables_are_the_defaults() {
        let keys = [(ACCESS_KEY, "id"), (SECRET_KEY, "key")];
        let amazon = access(&ObjectStoreFlags::default(), &keys).unwrap();
        assert_eq!(
            (amazon.endpoint, &*amazon.region, amazon.is_path_style),
            (None, DEFAULT_REGION, false)
        );
        let others = [("AWS_ENDPOINT_URL", "http://s3.example"), ("AWS_REGION", "here")];
        let own = access(&ObjectStoreFlags::default(), &[keys, others].concat()).unwrap();
        assert_eq!(own.endpoint, "http://s3.example".parse().ok());
        assert_eq!((&*own.region, own.is_path_style), ("here", true));
    }

    #[test]
    fn a_key_file_beats_the_variables_however_an_editor_saved_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}from-file \r\n").unwrap();
        let flags = ObjectStoreFlags {
            object_store_secret_key_file: Some(file.path().to_owned()),
            ..Default::default()
        };
        let variables = [(ACCESS_KEY, "id"), (SECRET_KEY, "key"), (SESSION_TOKEN, "token")];
        let credentials = access(&flags, &variables).unwrap().credentials;
        assert!(matches!(
            credentials,
            Credentials::Keys { secret_key, session_token: None, .. } if secret_key.0 == b"from-file"
        ));
    }
}
