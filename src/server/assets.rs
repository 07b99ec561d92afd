//! The dashboard's files, which are compiled in.

use axum::Router;
use axum::http::header;
use axum::routing::get;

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
    files
        .into_iter()
        .fold(Router::new(), |routes, (path, kind, text)| {
            let answer = (
                [(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))],
                text,
            );
            routes.route(path.trim_end_matches("index.html"), get(answer))
        })
}
