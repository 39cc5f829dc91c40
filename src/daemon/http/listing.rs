//! Searches, sorts and pages the rows of a table on the dashboard. The node does this, and not the browser, so that it
//! covers every row while a response stays small.

use hyper::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};

use super::access::HttpError;
use super::query::Query;

const PAGE_SIZE: usize = 20;
/// Each word is looked for in every row, on the thread that also answers the probes.
const MAX_SEARCH_WORDS: usize = 16;

/// A row of a table.
pub trait Row: Serialize {
    /// Returns the texts in which a search looks.
    fn texts(&self) -> impl Iterator<Item = &str>;

    /// Returns the row's value in a column, or `None` if the table cannot be sorted by such a column.
    fn sort_key(&self, column: &str) -> Option<SortKey<'_>>;
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum SortKey<'a> {
    Number(i128),
    Text(&'a str),
    /// An unknown value comes last in either order.
    Unknown,
}

impl<'a> SortKey<'a> {
    pub fn number(value: Option<impl Into<i128>>) -> Self {
        value.map_or(Self::Unknown, |value| Self::Number(value.into()))
    }

    pub fn text(value: Option<&'a str>) -> Self {
        value.map_or(Self::Unknown, Self::Text)
    }
}

fn bad_request(reason: String) -> HttpError {
    HttpError::new(StatusCode::BAD_REQUEST, reason)
}

/// Returns the page of `rows` that the parameters `search`, `sort`, `order` and `skip` choose. A row matches if it
/// contains each word of the search, in either case. Rows that the sort does not tell apart keep their order, which
/// should have the worst first.
pub fn page<R: Row>(rows: &[R], query: &Query) -> Result<Value, HttpError> {
    let search = query.get("search").unwrap_or_default().to_lowercase();
    let words: Vec<_> = search.split_whitespace().collect();
    if words.len() > MAX_SEARCH_WORDS {
        return Err(bad_request(format!(
            "a search may have at most {MAX_SEARCH_WORDS} words"
        )));
    }
    let has_words = |row: &R| {
        let text = row.texts().collect::<Vec<_>>().join(" ").to_lowercase();
        words.iter().all(|word| text.contains(word))
    };
    let matches = |row: &&R| words.is_empty() || has_words(row);
    let mut matching: Vec<_> = rows.iter().filter(matches).collect();
    if let Some(column) = query.get("sort") {
        sort(&mut matching, column, query.get("order"))?;
    }
    let skip = query.get("skip").unwrap_or("0");
    let skip: usize = skip
        .parse()
        .map_err(|_| bad_request(format!("skip must be a number of rows, not {skip:?}")))?;
    // Rows can disappear while someone looks at the last page, who then gets the new last page.
    let skip = skip.min(matching.len().saturating_sub(1) / PAGE_SIZE * PAGE_SIZE);
    Ok(json!({
        "rows": matching[skip..matching.len().min(skip + PAGE_SIZE)],
        "total": rows.len(),
        "matching": matching.len(),
        "skip": skip,
        "page_size": PAGE_SIZE,
    }))
}

fn sort<R: Row>(rows: &mut [&R], column: &str, order: Option<&str>) -> Result<(), HttpError> {
    let is_descending = match order {
        None | Some("ascending") => false,
        Some("descending") => true,
        Some(other) => Err(bad_request(format!(
            "the order must be ascending or descending, not {other:?}"
        )))?,
    };
    if rows.first().is_some_and(|row| row.sort_key(column).is_none()) {
        return Err(bad_request(format!("this table cannot be sorted by {column:?}")));
    }
    rows.sort_by(|a, b| {
        let keys = [a, b].map(|row| row.sort_key(column));
        let is_reversed = is_descending && !keys.contains(&Some(SortKey::Unknown));
        let ordering = keys[0].cmp(&keys[1]);
        if is_reversed { ordering.reverse() } else { ordering }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize)]
    struct Item {
        name: String,
        size: Option<u32>,
    }

    impl Row for Item {
        fn texts(&self) -> impl Iterator<Item = &str> {
            [self.name.as_str()].into_iter()
        }

        fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
            (column == "size").then(|| SortKey::number(self.size))
        }
    }

    /// Returns the sizes on a page of 45 items, of which the first has no size.
    fn sizes(query: &str) -> Result<Vec<Option<u64>>, String> {
        let item = |size| Item {
            name: format!("Ítem {size}"),
            size: (size > 0).then_some(size),
        };
        let rows: Vec<_> = (0..45).map(item).collect();
        let query = Query::of(&format!("/?{query}").parse().unwrap());
        let page = page(&rows, &query).map_err(|error| error.reason.into_owned())?;
        let rows = page["rows"].as_array().unwrap().iter();
        Ok(rows.map(|row| row["size"].as_u64()).collect())
    }

    #[test]
    fn a_search_needs_each_word_in_any_case_and_covers_every_page() {
        assert_eq!(sizes("search=44+%C3%ADTEM+"), Ok(vec![Some(44)]));
        assert_eq!(sizes("search=44+other"), Ok(vec![]));
    }

    #[test]
    fn unknown_values_come_last_in_either_order() {
        let last_page = |order| sizes(&format!("sort=size&order={order}&skip=40")).unwrap();
        assert_eq!(
            last_page("ascending"),
            [Some(41), Some(42), Some(43), Some(44), None]
        );
        assert_eq!(
            last_page("descending"),
            [Some(4), Some(3), Some(2), Some(1), None]
        );
    }

    #[test]
    fn a_page_beyond_the_end_is_the_last_one() {
        assert_eq!(sizes(&format!("skip={}", usize::MAX)), sizes("skip=40"));
        assert_eq!(sizes("").unwrap().len(), PAGE_SIZE);
    }

    #[test]
    fn a_bad_parameter_is_named() {
        for (query, word) in [
            ("skip=-1", "skip"),
            (&format!("search={}", "a+".repeat(MAX_SEARCH_WORDS + 1)), "words"),
            ("sort=colour", "colour"),
            ("sort=size&order=up", "order"),
        ] {
            assert!(sizes(query).unwrap_err().contains(word), "{query}");
        }
    }
}
