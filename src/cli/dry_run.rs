//! `run-job --dry-run`.

use ureq::http::Request;

use super::terminal::{say, say_verbatim};
use crate::admin::Admin;
use crate::error::Result;
use crate::logs::one_line;
use crate::secret;

pub(super) fn print(admin: &Admin, job: &str, limit: usize) -> Result<()> {
    let privacy = &admin.config().job(job)?.privacy;
    for (message, request) in admin.preview(job, limit)? {
        say(&one_line(&format!("# row {}", privacy.key_of(&message))));
        // The recipient stays whole, since its spelling is much of what a dry run is there to show.
        let censor = privacy.redacting([message.payload()]);
        let lines = request
            .as_ref()
            .map_or_else(|cause| vec![format!("no request: {cause}")], lines_of);
        lines
            .iter()
            .for_each(|line| say_verbatim(&one_line(&secret::mask(&censor.hide(line)))));
        say("");
    }
    say(&format!(
        "{job}: {} row(s) wait. Nothing was sent.",
        admin.backlog(job)?.0
    ));
    Ok(())
}

fn lines_of(request: &Request<Vec<u8>>) -> Vec<String> {
    // A credential may be encoded or signed by now, so that its text alone would not find it.
    let shown = |name: &str, value: &str| {
        if secret::is_credential(name) && name != "idempotency-key" {
            "***".to_owned()
        } else {
            secret::mask(value).into_owned()
        }
    };
    let pairs = |form: &[u8]| {
        Vec::from_iter(
            url::form_urlencoded::parse(form)
                .map(|(name, value)| format!("{name}={}", shown(&name, &value))),
        )
        .join("&")
    };
    let (uri, headers) = (request.uri(), request.headers());
    let host = uri
        .authority()
        .and_then(|authority| authority.as_str().rsplit('@').next())
        .unwrap_or_default();
    let query = uri
        .query()
        .map(|query| format!("?{}", pairs(query.as_bytes())))
        .unwrap_or_default();
    let mut lines = vec![format!(
        "{} {}://{host}{}{query}",
        request.method(),
        uri.scheme_str().unwrap_or_default(),
        uri.path()
    )];
    lines.extend(headers.iter().map(|(name, value)| {
        format!(
            "{name}: {}",
            shown(name.as_str(), &String::from_utf8_lossy(value.as_bytes()))
        )
    }));
    let is_form = headers
        .get("content-type")
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/x-www-form"));
    lines.push(if is_form {
        pairs(request.body())
    } else {
        String::from_utf8_lossy(request.body()).into_owned()
    });
    lines
}
