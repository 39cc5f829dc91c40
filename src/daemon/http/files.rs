//! The dashboard's files, which are compiled into the binary.

/// Pairs the name of each file in `page` with its text.
macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("page/", $name))),)*]
    };
}

const FILES: &[(&str, &str)] = files![
    "address.js",
    "audit.js",
    "brokers.js",
    "chart.js",
    "doctor.js",
    "dom.js",
    "feed.js",
    "group.js",
    "header.js",
    "icon.svg",
    "index.html",
    "live.js",
    "main.js",
    "overview.js",
    "panel.js",
    "partitions.js",
    "poll.js",
    "queues.js",
    "record.js",
    "record_bytes.js",
    "record_form.js",
    "records.css",
    "records.js",
    "states.js",
    "style.css",
    "table.js",
    "topic.js",
    "units.js",
];

/// Returns the content type and the text of the file that a URL's path names.
pub fn find(path: &str) -> Option<(&'static str, &'static str)> {
    let wanted = match path.strip_prefix('/')? {
        "" => "index.html",
        name => name,
    };
    let (name, text) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let content_type = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => return None,
    };
    Some((content_type, text))
}
