//! Character sets by the names that people and servers give them.

use encoding_rs::Encoding;

/// Returns the encoding of this name. The web's list of names lacks those that Java, Windows and
/// MySQL use for Korean, so they are added here.
pub(crate) fn named(name: &str) -> Option<&'static Encoding> {
    match name.trim().to_ascii_lowercase().as_str() {
        "cp949" | "ms949" | "ms_949" | "x-windows-949" | "uhc" | "euckr" | "euc_kr" => {
            Some(encoding_rs::EUC_KR)
        }
        label => Encoding::for_label(label.as_bytes()),
    }
}

/// Returns the `charset` parameter of a `Content-Type` header.
pub(crate) fn label_of(content_type: &str) -> Option<String> {
    let parsed: mime::Mime = content_type.trim().parse().ok()?;
    Some(parsed.get_param(mime::CHARSET)?.to_string())
}
