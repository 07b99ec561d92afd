//! Filters for what every Korean sender writes.

use minijinja::{Environment, Error, ErrorKind, Value};
use unicode_normalization::UnicodeNormalization;

/// The longest SMS, in EUC-KR bytes.
const SMS_BYTES: usize = 90;

pub(super) fn add_to(environment: &mut Environment<'static>) {
    environment.add_filter("national", |number: Value| phone(&number).map(|phone| phone.national));
    environment.add_filter("e164", |number: Value| phone(&number).map(|phone| phone.e164));
    environment.add_filter("nfc", |text: Value| composed(&text));
    environment.add_filter("euckr_bytes", |text: Value| euckr_bytes(&text));
    environment
        .add_filter("sms_type", |text: Value| if euckr_bytes(&text) > SMS_BYTES { "LMS" } else { "SMS" });
    environment.add_filter("fill", fill);
    environment.add_filter("kakao_variables", kakao_variables);
}

fn wrong(cause: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}

fn text_of(value: &Value) -> String {
    if value.is_none() { String::new() } else { value.to_string() }
}

struct Phone {
    national: String,
    e164: String,
}

/// A number with no `+` is Korean. One of another country stays in E.164 form.
pub(crate) fn e164(text: &str) -> Option<String> {
    phone(&text.into()).ok().map(|phone| phone.e164)
}

fn phone(value: &Value) -> Result<Phone, Error> {
    let text = text_of(value);
    let text = if text.is_ascii() { text } else { text.nfkc().collect() };
    // A number that went through a spreadsheet or a float column.
    let text = text.trim().strip_suffix(".0").unwrap_or(text.trim());
    let digits: String = text.chars().filter(char::is_ascii_digit).collect();
    let is_mobile = |rest: &str| {
        (9..=10).contains(&rest.len()) && ["10", "11", "12", "16", "17", "18", "19"].contains(&&rest[..2])
    };
    let is_service = |rest: &str| rest.len() == 8 && rest.starts_with('1');
    let is_korean =
        |rest: &&str| is_service(rest) || (8..=11).contains(&rest.len()) && !rest.starts_with('0');
    let international = text.trim_start_matches('(').starts_with('+');
    let rest = match (digits.strip_prefix("82"), digits.strip_prefix('0')) {
        _ if text.chars().any(char::is_alphabetic) => None,
        (Some(rest), _) if international || rest.len() > 8 => Some(rest.strip_prefix('0').unwrap_or(rest)),
        _ if international && (8..=15).contains(&digits.len()) => {
            return Ok(Phone { national: format!("+{digits}"), e164: format!("+{digits}") });
        }
        (_, Some(rest)) => Some(rest),
        // An integer column has lost the leading zero.
        _ => Some(digits.as_str()).filter(|rest| is_mobile(rest) || is_service(rest)),
    };
    let rest = rest.filter(is_korean).ok_or_else(|| wrong("not a phone number".to_owned()))?;
    let national = if is_service(rest) { rest.to_owned() } else { format!("0{rest}") };
    Ok(Phone { national, e164: format!("+82{rest}") })
}

/// macOS writes Hangul decomposed, which EUC-KR cannot encode.
fn composed(text: &Value) -> String {
    text_of(text).nfc().collect()
}

fn euckr_bytes(text: &Value) -> usize {
    composed(text).chars().map(|character| if character.is_ascii() { 1 } else { 2 }).sum()
}

/// The names and values in a JSON column, or in a text column that holds JSON.
fn variables(source: &Value) -> Result<Vec<(String, String)>, Error> {
    let source = match source.as_str().map(str::trim) {
        _ if source.is_none() => return Ok(Vec::new()),
        Some("") => return Ok(Vec::new()),
        Some(json) => {
            serde_json::from_str(json).map_err(|_| wrong("the variables are not JSON".to_owned()))?
        }
        None => source.clone(),
    };
    let pair = |key: Value| {
        let name = key.to_string();
        let bare = name.strip_prefix("#{").and_then(|rest| rest.strip_suffix('}')).unwrap_or(&name);
        Ok((bare.to_owned(), text_of(&source.get_item(&key)?)))
    };
    source.try_iter()?.map(pair).collect()
}

/// Replaces each `#{name}` once, so that a value which looks like a variable stays as it is.
fn fill(text: Value, values: Value) -> Result<String, Error> {
    let (text, values) = (text_of(&text), variables(&values)?);
    let (mut out, mut rest) = (String::new(), text.as_str());
    while let Some((before, after)) = rest.split_once("#{")
        && let Some((name, after)) = after.split_once('}')
    {
        let value = values.iter().find(|(known, _)| known == name);
        out.extend([before, &value.ok_or_else(|| wrong(format!("#{{{name}}} has no value")))?.1]);
        rest = after;
    }
    Ok(out + rest)
}

fn kakao_variables(values: Value) -> Result<Value, Error> {
    Ok(Value::from_pairs(
        variables(&values)?.into_iter().map(|(name, value)| (format!("#{{{name}}}"), value)),
    ))
}

#[cfg(test)]
mod tests {
    use super::super::ENVIRONMENT;

    fn eval(expression: &str) -> Option<String> {
        ENVIRONMENT.render_str(&format!("{{{{ {expression} }}}}"), ()).ok()
    }

    #[test]
    fn every_spelling_of_a_number_gives_the_same() {
        let spellings = [
            "'010-1234-5678'",
            "'010 1234 5678'",
            "'010.1234.5678'",
            "'+82 10-1234-5678'",
            "'+82 010 1234 5678'",
            "'+82 (0)10 1234 5678'",
            "'821012345678'",
            "1012345678",
            "1012345678.0",
            "'01012345678   '",
            "'０１０－１２３４－５６７８'",
            "'(+82) 10 1234 5678'",
        ];
        for spelling in spellings {
            assert_eq!(eval(&format!("{spelling} | national")).as_deref(), Some("01012345678"), "{spelling}");
            assert_eq!(eval(&format!("{spelling} | e164")).as_deref(), Some("+821012345678"), "{spelling}");
        }
        for (given, national) in
            [("1544-1234", "15441234"), ("02-123-4567", "021234567"), ("+1 415 555 0100", "+14155550100")]
        {
            assert_eq!(eval(&format!("'{given}' | national")).as_deref(), Some(national));
        }
        for wrong in
            ["''", "none", "'010-1234'", "'1.01235E+09'", "'4155550100'", "'010-1234-5678, 010-1111-2222'"]
        {
            assert_eq!(eval(&format!("{wrong} | national")), None, "{wrong}");
        }
    }

    #[test]
    fn ninety_euc_kr_bytes_are_an_sms() {
        assert_eq!(eval("'a가\u{1100}\u{1161}\\r\\n' | euckr_bytes").as_deref(), Some("7"));
        assert_eq!(eval("('가' * 45) | sms_type").as_deref(), Some("SMS"));
        assert_eq!(eval("('가' * 45 ~ 'a') | sms_type").as_deref(), Some("LMS"));
    }

    #[test]
    fn variables_are_filled_once() {
        assert_eq!(eval("'#{a}, #{b}' | fill({'a': '#{b}', '#{b}': 2})").as_deref(), Some("#{b}, 2"));
        assert_eq!(eval("'#{이름}' | fill('{\"이름\": \"김\"}')").as_deref(), Some("김"));
        assert_eq!(eval("'#{a}' | fill(none)"), None);
        assert_eq!(
            eval("{'a': 1} | kakao_variables | tojson").unwrap().replace(' ', ""),
            r##"{"#{a}":"1"}"##
        );
    }
}
