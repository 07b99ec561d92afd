//! The dashboard's files, which are compiled in.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Makes an array with the path, the media type and the text of each file.
macro_rules! files {
    ($($kind:literal: $($name:literal),+;)+) => {
        [$($((concat!("/", $name), $kind, include_str!(concat!("dashboard/", $name))),)+)+]
    };
}

pub(super) fn routes() -> Router {
    let files = files! {
        "text/html": "index.html";
        "text/css": "style.css";
        "image/svg+xml": "icon.svg";
        "text/javascript": "main.js", "api.js", "dom.js", "format.js", "chart.js", "orders.js", "overview.js", "executions.js", "messages.js";
    };
    let mut routes = Router::new();
    for (path, media_type, text) in files {
        let headers = [(header::CONTENT_TYPE, format!("{media_type}; charset=utf-8"))];
        routes = routes.route(path.trim_end_matches("index.html"), get((headers, text)));
    }
    routes
}
