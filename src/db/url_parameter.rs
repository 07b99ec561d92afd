//! Takes the parameters that pitcher reads itself out of a URL, because the drivers refuse them.

use url::Url;

/// Removes a parameter from `url` and returns its value. The others stay spelled as they were.
pub(super) fn take_parameter(url: &mut Url, name: &str) -> Option<String> {
    let value = url
        .query_pairs()
        .find(|(key, _)| key == name)?
        .1
        .into_owned();
    let others = url
        .query()?
        .split('&')
        .filter(|pair| pair.split('=').next() != Some(name));
    let query = others.collect::<Vec<_>>().join("&");
    url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
    Some(value)
}
