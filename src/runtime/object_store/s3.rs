//! Sets up the `object_store` crate's client for an S3 server.

use std::error::Error;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};

use super::config::{Credentials, Endpoint, S3Access};
use crate::protocol::wire::Secret;

/// How often a request is repeated after a failure that may pass.
const MAX_RETRIES: usize = 3;
/// The variables through which EKS and ECS say where a role's keys are. Without them, EC2's metadata service is asked.
const ROLE_VARIABLES: [(&str, AmazonS3ConfigKey); 6] = [
    (
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        AmazonS3ConfigKey::WebIdentityTokenFile,
    ),
    ("AWS_ROLE_ARN", AmazonS3ConfigKey::RoleArn),
    ("AWS_ROLE_SESSION_NAME", AmazonS3ConfigKey::RoleSessionName),
    (
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        AmazonS3ConfigKey::ContainerCredentialsRelativeUri,
    ),
    (
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        AmazonS3ConfigKey::ContainerCredentialsFullUri,
    ),
    (
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        AmazonS3ConfigKey::ContainerAuthorizationTokenFile,
    ),
];

/// Builds a client, without sending anything. `timeout` applies to each attempt.
pub fn client(bucket: &str, access: &S3Access, timeout: Duration) -> Result<AmazonS3, Box<dyn Error>> {
    let is_plaintext = matches!(&access.endpoint, Some(Endpoint(url)) if url.scheme() == "http");
    let options = ClientOptions::new()
        .with_timeout(timeout)
        .with_allow_http(is_plaintext);
    let authorities = Certificate::from_pem_bundle(&access.authorities_pem)?;
    let options = (authorities.into_iter()).fold(options, ClientOptions::with_root_certificate);
    let mut builder = AmazonS3Builder::new()
        .with_client_options(options)
        .with_bucket_name(bucket)
        .with_region(&access.region)
        .with_virtual_hosted_style_request(!access.is_path_style)
        // TLS already protects the bytes, and hashing them again would cost more CPU than sending them.
        .with_unsigned_payload(!is_plaintext)
        // Some servers, such as Google's, lack the call that deletes several objects.
        .with_disable_bulk_delete(true)
        .with_retry(RetryConfig {
            backoff: BackoffConfig::default(),
            max_retries: MAX_RETRIES,
            retry_timeout: 2 * timeout,
        });
    if let Some(endpoint) = &access.endpoint {
        builder = builder.with_endpoint(address(endpoint, bucket, access.is_path_style)?);
    }
    Ok(with_credentials(builder, &access.credentials).build()?)
}

/// Returns the address that requests go to. The library adds the bucket's name to a path, but not to a host name.
pub(super) fn address(
    Endpoint(url): &Endpoint,
    bucket: &str,
    is_path_style: bool,
) -> Result<String, &'static str> {
    let mut url = url.clone();
    if !is_path_style {
        let host = url.domain().map(|domain| format!("{bucket}.{domain}"));
        host.and_then(|host| url.set_host(Some(&host)).ok()).ok_or(
            "the bucket's name cannot be put before the endpoint's host; use --object-store-path-style true",
        )?;
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

/// The library asks the cloud's metadata service whenever it has no keys, so only `CloudRole` leaves them out.
fn with_credentials(builder: AmazonS3Builder, credentials: &Credentials) -> AmazonS3Builder {
    let text = |secret: &Secret| String::from_utf8_lossy(&secret.0).into_owned();
    match credentials {
        Credentials::Keys {
            access_key,
            secret_key,
            session_token,
        } => {
            let builder = builder
                .with_access_key_id(text(access_key))
                .with_secret_access_key(text(secret_key));
            (session_token.iter().map(text)).fold(builder, AmazonS3Builder::with_token)
        }
        Credentials::CloudRole => ROLE_VARIABLES
            .into_iter()
            .filter_map(|(variable, key)| Some((key, std::env::var(variable).ok()?)))
            .fold(builder, |builder, (key, value)| builder.with_config(key, value)),
    }
}
