//! Finds the user and the password in `sasl.jaas.config`: `Module required username="a" password="b";`.

const EXPECTED_SYNTAX: &str = "expected MODULE required username=\"NAME\" password=\"PASSWORD\";";

/// The credentials in a JAAS entry. Either may be missing, and then comes from a flag, a variable or a prompt.
#[derive(Default)]
pub struct Credentials {
    pub user: Option<String>,
    pub password: Option<String>,
}

/// Parses the value of `sasl.jaas.config`. Options other than the user and the password are ignored.
pub fn parse(mut text: &str) -> Result<Credentials, &'static str> {
    let module = take_word(&mut text)?;
    let _control_flag = take_word(&mut text)?;
    if !["PlainLoginModule", "ScramLoginModule"]
        .iter()
        .any(|known| module.ends_with(known))
    {
        return Err("only PlainLoginModule and ScramLoginModule are supported");
    }
    let mut credentials = Credentials::default();
    while !matches!(text.trim(), "" | ";") {
        let name = take_word(&mut text)?;
        text = text.trim_start().strip_prefix('=').ok_or(EXPECTED_SYNTAX)?;
        let value = take_word(&mut text)?;
        match &*name {
            "username" => credentials.user = Some(value),
            "password" => credentials.password = Some(value),
            "tokenauth" if value == "true" => return Err("delegation tokens are not supported"),
            _ => {}
        }
    }
    Ok(credentials)
}

/// Removes the next word from the front of `text` and returns it. The word may be in single or double quotes.
fn take_word(text: &mut &str) -> Result<String, &'static str> {
    *text = text.trim_start();
    let mut letters = text.chars();
    let Some(quote @ ('"' | '\'')) = letters.next() else {
        let ends_word = |letter: char| letter.is_whitespace() || "=;\"'".contains(letter);
        let (word, rest) = text.split_at(text.find(ends_word).unwrap_or(text.len()));
        *text = rest;
        return if word.is_empty() {
            Err(EXPECTED_SYNTAX)
        } else {
            Ok(word.to_owned())
        };
    };
    let mut word = String::new();
    loop {
        match letters.next().ok_or("a quote is not closed")? {
            letter if letter == quote => break,
            '\\' => word.extend(letters.next().map(|escaped| match escaped {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                other => other,
            })),
            letter => word.push(letter),
        }
    }
    *text = letters.as_str();
    Ok(word)
}
