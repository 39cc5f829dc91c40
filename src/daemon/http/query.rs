//! Reads the parameters in a request's URL.

use hyper::{StatusCode, Uri};

use super::access::HttpError;

/// The decoded parameters of a request. Their size is bounded by the limit on a request's head.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(uri: &Uri) -> Self {
        let text = uri.query().unwrap_or_default();
        Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    /// Returns the first value of a parameter.
    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(key, _)| key == name)?;
        Some(value)
    }

    pub fn required(&self, name: &str) -> Result<&str, HttpError> {
        self.get(name).ok_or_else(|| {
            HttpError::new(
                StatusCode::BAD_REQUEST,
                format!("the parameter {name} is missing"),
            )
        })
    }
}
