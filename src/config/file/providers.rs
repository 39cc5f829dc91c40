//! Replaces placeholders such as `${env:NAME}` and `${file:PATH:KEY}`, as Kafka's config providers do.

use std::fs;
use std::path::Path;

use encoding_rs::UTF_8;
use regex::bytes::RegexBuilder;

use super::{ConfigFileError, MAX_FILE_BYTES, Property, Variables, is_secret_name, properties};

const PROVIDERS: &str = "config.providers";
const PACKAGE: &str = "org.apache.kafka.common.config.provider";
const ENV_CLASS: &str = "EnvVarConfigProvider";
const FILE_CLASS: &str = "FileConfigProvider";
const DIRECTORY_CLASS: &str = "DirectoryConfigProvider";

pub(super) fn is_about_providers(name: &str) -> bool {
    name.strip_prefix(PROVIDERS)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The text between `${` and `}`, which is `PROVIDER:[PATH:]KEY`.
struct Placeholder<'a> {
    provider: &'a str,
    path: &'a str,
    key: &'a str,
}

impl<'a> Placeholder<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (provider, rest) = text.split_once(':')?;
        let (path, key) = rest.split_once(':').unwrap_or(("", rest));
        Some(Self { provider, path, key })
    }
}

/// The providers that the configuration declares.
pub(super) struct Providers<'a> {
    entries: &'a [Property],
    variables: &'a Variables,
}

impl<'a> Providers<'a> {
    pub fn new(entries: &'a [Property], variables: &'a Variables) -> Self {
        Self { entries, variables }
    }

    /// Returns the entry with its placeholders replaced. Where Kafka would keep a placeholder as literal text, this
    /// fails, because that text would become a directory's name or a password that anyone can guess.
    pub fn resolve(&self, property: &Property) -> Result<Property, ConfigFileError> {
        let mut value = String::new();
        let mut has_provided_secret = false;
        let mut rest = property.value.as_str();
        while let Some((before, after)) = rest.split_once("${")
            && let Some((text, after)) = after.split_once('}')
        {
            value += before;
            rest = after;
            match Placeholder::parse(text) {
                Some(placeholder) => {
                    value += &self.replace(&placeholder, text, property)?;
                    has_provided_secret |= is_secret_name(placeholder.key);
                }
                None => {
                    check_not_for_shell(text, property)?;
                    value += &format!("${{{text}}}");
                }
            }
        }
        let mut resolved = property.with_value((value + rest).trim());
        resolved.has_provided_secret = has_provided_secret;
        Ok(resolved)
    }

    /// Returns the replacement for the placeholder `text` in `property`.
    fn replace(
        &self,
        placeholder: &Placeholder,
        text: &str,
        property: &Property,
    ) -> Result<String, ConfigFileError> {
        let alias = placeholder.provider;
        let is_listed = self
            .entry(PROVIDERS)
            .is_some_and(|listed| listed.items().any(|item| item == alias));
        let class = self.entry(&format!("{PROVIDERS}.{alias}.class"));
        match class.filter(|_| is_listed) {
            Some(class) => self
                .look_up(&class.value, placeholder)
                .map_err(|reason| property.invalid(format_args!("cannot replace ${{{text}}}: {reason}"))),
            None => Err(property.invalid(advice_to_declare(alias, property))),
        }
    }

    fn entry(&self, name: &str) -> Option<&Property> {
        self.entries
            .iter()
            .find(|entry| entry.name == name && !entry.value.is_empty())
    }

    fn parameter(&self, alias: &str, name: &str) -> Option<&Property> {
        self.entry(&format!("{PROVIDERS}.{alias}.param.{name}"))
    }

    fn look_up(&self, class: &str, placeholder: &Placeholder) -> Result<String, String> {
        let Placeholder { path, key, .. } = placeholder;
        match class
            .strip_prefix(PACKAGE)
            .and_then(|name| name.strip_prefix('.'))
        {
            Some(ENV_CLASS) => self.variable(placeholder),
            Some(FILE_CLASS) => {
                let path = self.allowed_path(placeholder)?;
                check_small_file(path)?;
                let entry = properties::read(path)?
                    .into_iter()
                    .find(|entry| entry.name == *key);
                Ok(entry.ok_or("the file has no such key")?.value)
            }
            Some(DIRECTORY_CLASS) if key.contains('/') => Err(format!("the key must name a file in {path}")),
            Some(DIRECTORY_CLASS) => read_value(&self.allowed_path(placeholder)?.join(key)),
            _ => Err(format!(
                "Raudal cannot run {class}, and has Kafka's {ENV_CLASS}, {FILE_CLASS} and {DIRECTORY_CLASS}"
            )),
        }
    }

    fn variable(&self, Placeholder { provider, path, key }: &Placeholder) -> Result<String, String> {
        if !path.is_empty() {
            return Err("a variable takes neither a path nor a default".to_owned());
        }
        if let Some(allowed) = self.parameter(provider, "allowlist.pattern") {
            let pattern = RegexBuilder::new(&format!("^(?:{})$", allowed.value))
                .unicode(false)
                .build()
                .map_err(|_| format!("{} is not a valid pattern", allowed.name))?;
            if !pattern.is_match(key.as_bytes()) {
                return Err(format!("{} does not allow the variable", allowed.name));
            }
        }
        let value = self.variables.get(*key).ok_or("the variable is not set")?;
        Ok(value.clone())
    }

    /// Returns the placeholder's path, unless it is outside the provider's `allowed.paths`.
    fn allowed_path<'p>(&self, placeholder: &Placeholder<'p>) -> Result<&'p Path, String> {
        if placeholder.path.is_empty() {
            return Err("expected a path and a key".to_owned());
        }
        let path = Path::new(placeholder.path);
        if let Some(allowed) = self.parameter(placeholder.provider, "allowed.paths") {
            // Real paths are compared, so that neither `..` nor a link leads out of the allowed ones.
            let real = path.canonicalize().map_err(|error| unreadable(path, error))?;
            let mut roots = allowed.items().filter_map(|root| fs::canonicalize(root).ok());
            if !roots.any(|root| real.starts_with(root)) {
                return Err(format!("{} does not allow the path", allowed.name));
            }
        }
        Ok(path)
    }
}

/// Explains how to declare the provider `alias`. In a secret, an alias that is not one of the usual ones may be a part
/// of the password, so it is not quoted.
fn advice_to_declare(alias: &str, property: &Property) -> String {
    let class = match alias {
        "env" => ENV_CLASS,
        "file" => FILE_CLASS,
        "dir" | "directory" => DIRECTORY_CLASS,
        _ if property.is_secret() => {
            return format!("its placeholder names no provider that {PROVIDERS} declares");
        }
        _ => {
            return format!(
                "the provider '{alias}' needs to be in {PROVIDERS}, and to have a {PROVIDERS}.{alias}.class"
            );
        }
    };
    format!(
        "the provider '{alias}' is not declared; add it to {PROVIDERS}, and set {PROVIDERS}.{alias}.class={PACKAGE}.{class}"
    )
}

/// Fails if `${text}` is a variable that a shell or a template should have replaced. A mapping rule may use that form
/// for a named group.
fn check_not_for_shell(text: &str, property: &Property) -> Result<(), ConfigFileError> {
    let is_name = !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte));
    if is_name && !property.name.ends_with(".rules") {
        return Err(property.invalid(format_args!(
            "nothing replaces a placeholder without a provider; write ${{env:NAME}}, and declare it in {PROVIDERS}"
        )));
    }
    Ok(())
}

fn unreadable(path: &Path, error: std::io::Error) -> String {
    format!("cannot read {}: {error}", path.display())
}

fn check_small_file(path: &Path) -> Result<(), String> {
    let metadata = path.metadata().map_err(|error| unreadable(path, error))?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES as u64 {
        return Err(format!(
            "{} is not a file of at most {MAX_FILE_BYTES} bytes",
            path.display()
        ));
    }
    Ok(())
}

/// Returns the text of a file, without a byte order mark and without the white space around it.
pub(super) fn read_value(path: &Path) -> Result<String, String> {
    check_small_file(path)?;
    let bytes = fs::read(path).map_err(|error| unreadable(path, error))?;
    Ok(UTF_8.decode(&bytes).0.trim().to_owned())
}

/// Replaces the placeholders in a client's file. As for the Java client, they are plain text unless the file declares a
/// provider.
pub fn resolve_placeholders(
    entries: Vec<Property>,
    variables: &Variables,
) -> Result<Vec<Property>, ConfigFileError> {
    let providers = Providers::new(&entries, variables);
    if providers.entry(PROVIDERS).is_none() {
        return Ok(entries);
    }
    entries.iter().map(|entry| providers.resolve(entry)).collect()
}
