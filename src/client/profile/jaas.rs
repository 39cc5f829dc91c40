//! Finds the user and the password in `sasl.jaas.config`: `Module required username="a" password="b";`.

const FORM: &str = "expected MODULE required username=\"NAME\" password=\"PASSWORD\";";

/// Either may be missing, and then comes from a flag, a variable or a prompt.
pub fn user_and_password(mut text: &str) -> Result<(Option<String>, Option<String>), &'static str> {
    let module = word(&mut text)?;
    let _flag = word(&mut text)?;
    if !["PlainLoginModule", "ScramLoginModule"].iter().any(|known| module.ends_with(known)) {
        return Err("only PlainLoginModule and ScramLoginModule are supported");
    }
    let mut user = None;
    let mut password = None;
    while !matches!(text.trim(), "" | ";") {
        let name = word(&mut text)?;
        text = text.trim_start().strip_prefix('=').ok_or(FORM)?;
        let value = word(&mut text)?;
        match &*name {
            "username" => user = Some(value),
            "password" => password = Some(value),
            "tokenauth" if value == "true" => return Err("delegation tokens are not supported"),
            _ => {}
        }
    }
    Ok((user, password))
}

/// Removes the next word from the front of `text` and returns it. The word may be in single or double quotes.
fn word(text: &mut &str) -> Result<String, &'static str> {
    *text = text.trim_start();
    let mut letters = text.chars();
    let Some(quote @ ('"' | '\'')) = letters.next() else {
        let ends = |letter: char| letter.is_whitespace() || "=;\"'".contains(letter);
        let word;
        (word, *text) = text.split_at(text.find(ends).unwrap_or(text.len()));
        return if word.is_empty() { Err(FORM) } else { Ok(word.to_owned()) };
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
