//! The expected results in `MATCHES` and `REFUSED` are those of RE2/J 1.8, which Kafka 4.4 uses.

use super::*;

/// Each row has an expression, names that it matches, and names that it does not match.
#[rustfmt::skip]
const MATCHES: &[(&str, &[&str], &[&str])] = &[
    (r"a|b-.*", &["a", "b-1"], &["ab-1", "b-\n"]),
    (r"", &[""], &["a"]),
    (r"a|", &["a", ""], &["b"]),
    (r"\Qa.b\E-\d+", &["a.b-12"], &["axb-12", "a.b-٣"]),
    (r"\Qab\E*", &["a", "abb"], &["abab"]),
    (r"\Qa.(", &["a.("], &["ax("]),
    (r"\\Qa.", &[r"\Qab"], &["a."]),
    (r"\pL+\pN", &["ab1", "é٣"], &["a-1"]),
    (r"\p{Lu}\P{Lu}\p{^Ll}\P{^Ll}", &["AbCd"], &["ABCd", "AbCD"]),
    (r"[\p{Latin}\p{Pd}]+", &["a-é"], &["α", "_"]),
    (r"\p{Greek}\p{Any}\p{Zl}", &["α\n\u{2028}"], &["a\n\u{2028}"]),
    (r"\p{Sc}\p{Cf}", &["$\u{ad}"], &["a\u{ad}"]),
    (r"\pC|\p{Cs}", &["\x01"], &["\u{378}", "a"]),
    (r"(?i)\w{1,249}", &["Orders", "\u{212a}"], &["é"]),
    (r"(?i)\W", &["-"], &["k", "S"]),
    (r"(?i)[^k]é", &["aÉ"], &["Ké"]),
    (r"(?i)\x{212a}", &["k", "K"], &["l"]),
    (r"(?i)\p{Lu}[[:lower:]]", &["aB"], &["1B"]),
    (r"(?i)[\p{Ll}k]", &["a", "K"], &["A"]),
    (r"a(?i)b|c", &["aB", "C"], &["Ab"]),
    (r"((?i)a)b(?i:c)d", &["AbCd"], &["ABCd", "AbCD"]),
    (r"(?ii-i)(?)(?U)a+?", &["aa"], &["A"]),
    (r"(?s).(?-s).", &["\na"], &["a\n"]),
    (r"(?m)a$\n^b", &["a\nb"], &["ab"]),
    (r"^a$\n?", &["a"], &["a\n"]),
    (r"\Aa\b.\B.\z", &["a--", "aé-"], &["ab-", "a-b"]),
    (r"\141\0\08\x41\x{000042}", &["a\0\x008AB"], &["141"]),
    (r"\a\f\t\n\r\v", &["\x07\x0c\t\n\r\x0b"], &["aftnrv"]),
    (r"\<\>\_\-\é\ ", &["<>_-é "], &["_-é "]),
    (r"\s", &[" ", "\x0c"], &["\x0b", "\u{a0}"]),
    (r"[[:space:]][[:^alpha:][:upper:]]", &["\x0b1", " A", " é"], &[" a"]),
    (r"[:alpha:]", &[":", "p"], &["b"]),
    (r"a{,2}b{01}c{x}d{1, 2}{", &["a{,2}b{01}c{x}d{1, 2}{"], &["ab"]),
    (r"${env}|a}]", &["a}]"], &["${env}"]),
    (r"a{2}b{2,}c{0,1}?d{0}", &["aabb", "aabbbc"], &["aab", "aabbd"]),
    (r"a*(?i)+^*", &["", "aa"], &["A"]),
    (r"(?P<1st>a)(?<second_>b)", &["ab"], &["a"]),
    (r"[a[b]]", &["a]", "[]"], &["a", "b"]),
    (r"[a&&b]", &["a", "&"], &["c"]),
    (r"[+--b]", &[",", "b"], &["a"]),
    (r"[a~~b]", &["~", "a"], &["c"]),
    (r"[]a][^]]", &["]b", "a\n"], &["a]"]),
    (r"[\w-.]+", &["a-b.c"], &["a,b"]),
    (r"[a-c-e][-a][a-]", &["---", "eaa"], &["daa"]),
    (r"[[:a]", &["[", ":"], &["b"]),
    (r"[^\D]", &["1"], &["a"]),
    (r"a|\x{d800}|[\x{d900}-\x{e000}]", &["a", "\u{e000}"], &["\u{d7ff}"]),
    (r"a #b", &["a #b"], &["a"]),
];

#[rustfmt::skip]
const REFUSED: &[&str] = &[
    r"a)|(b", r"(a", r"[", r"[]", r"[^]", r"[a-", r"[b-a]", r"[a--b]", r"[a-\d]", r"[\b]", r"[\Qa\E]", r"[[:foo:]]",
    r"[[:]", r"*", r"a|+", r"(?i)*", r"{2}", r"a**", r"a*+", r"a+??", r"a{2}{3}", r"a{*", r"a{1001}", r"a{1001,}",
    r"a{2,1}", r"a{99999999999}", r"(?=a)", r"(?!a)", r"(?<=a)", r"(?<!a)b>", r"(?>a)", r"(?#a)", r"(?x)a", r"(?u)a",
    r"(?R)a", r"(?-)", r"(?i-:a)", r"(?i-s-m)", r"(?i", r"(?P<>a)", r"(?P<a.b>a)", r"(?P<a>a)(?<a>b)", r"(?P=a)", r"\",
    r"\1", r"\8", r"\C", r"\E", r"\Z", r"\G", r"\e", r"\h", r"\cA", r"\u0041", r"\x4", r"\x{}", r"\x{110000}", r"\x{41",
    r"\p", r"\p{L", r"\pl", r"\p{latin}", r"\p{Letter}", r"\p{IsLatin}", r"\p{Alpha}", r"\p{Cn}", r"\p{sc=Latin}",
];

#[test]
fn an_expression_matches_the_whole_names_that_it_matches_in_re2j() {
    for alphabet in [Alphabet::Ascii, Alphabet::Unicode] {
        for &(text, matching, others) in MATCHES {
            let pattern = Pattern::compile(text, alphabet).expect(text);
            let names = matching.iter().chain(others);
            for name in names.filter(|name| alphabet == Alphabet::Unicode || name.is_ascii()) {
                assert_eq!(
                    pattern.matches(name),
                    matching.contains(name),
                    "{text} on {name:?}"
                );
            }
        }
    }
}

#[test]
fn what_re2j_refuses_is_refused() {
    for text in REFUSED {
        let error = Pattern::compile(text, Alphabet::Ascii).err();
        assert!(matches!(error, Some(PatternError::Syntax(..))), "{text}");
    }
    let error = Pattern::compile("é[b-a]", Alphabet::Ascii).err().unwrap();
    assert_eq!(
        error.to_string(),
        "a range of characters runs backwards, at character 5"
    );
}

#[test]
fn only_an_expression_that_is_costly_to_compile_is_too_large() {
    let nested =
        |start: &str, end: &str, count| [start.repeat(count), "a".into(), end.repeat(count)].concat();
    for text in [
        r"[\pL\pN._-]{1,1000}".to_owned(),
        nested("(", ")", 10_000),
        nested("(b|c", ")*", 83),
    ] {
        assert!(Pattern::compile(&text, Alphabet::Ascii).is_ok(), "{text}");
    }
    for text in [
        "((a{999}){999}){999}".to_owned(),
        nested("(b|c", ")*", 4000),
        nested("", "*(?i)", 4000),
        r"\pL{0}".repeat(4000),
        r"(?i)[\0-\x{10ffff}]".repeat(1000),
    ] {
        let error = Pattern::compile(&text, Alphabet::Unicode).err();
        assert_eq!(error, Some(PatternError::TooLarge), "{}", &text[..20]);
    }
}
