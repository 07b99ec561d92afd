//! Turns the cells of a row into its JSON payload.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde::de::IgnoredAny;

use super::column::{CellFormat, Column};
use crate::db::{Cell, Record};

/// A cell's bytes are not text in the encoding that they should have.
struct InvalidText;

/// Replaces the content of `out` with a JSON object of the columns that are not hidden. Returns
/// the reason why the row cannot be sent, if a cell gives one.
pub(crate) fn write_payload(
    columns: &[Column],
    record: &Record,
    out: &mut Vec<u8>,
) -> Option<Box<str>> {
    let mut defect = None;
    out.clear();
    for (position, column) in columns.iter().enumerate() {
        if column.hidden {
            continue;
        }
        out.push(if out.is_empty() { b'{' } else { b',' });
        out.extend_from_slice(column.json_name.as_bytes());
        if let Err(InvalidText) = write_cell(record.cell(position), column, out) {
            write_json(&BASE64_STANDARD.encode(record.bytes(position)), out);
            let name = &column.name;
            let reason =
                format!("column `{name}` is not valid text; the payload has its bytes in Base64");
            defect = Some(reason.into());
        }
    }
    out.push(b'}');
    defect
}

fn write_json(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("writing to memory");
}

/// Writes a cell as a JSON value. It writes nothing if it fails.
fn write_cell(cell: Cell<'_>, column: &Column, out: &mut Vec<u8>) -> Result<(), InvalidText> {
    let format = column.format;
    if let (Cell::Text(bytes) | Cell::Blob(bytes), Some(encoding)) = (cell, column.encoding) {
        let text = encoding.decode_without_bom_handling_and_without_replacement(bytes);
        write_text(&text.ok_or(InvalidText)?, format, out);
        return Ok(());
    }
    match (cell, format) {
        (Cell::Null, _) => write_json(&(), out),
        (Cell::Bool(flag), _) => write_json(&flag, out),
        (Cell::Int(number), CellFormat::Decimal) => write_json(&number.to_string(), out),
        (Cell::Int(number), _) => write_json(&number, out),
        (Cell::Real(number), _) if format == CellFormat::Decimal || !number.is_finite() => {
            write_json(&number.to_string().replace("inf", "Infinity"), out);
        }
        (Cell::Real(number), _) => write_json(&number, out),
        (Cell::Blob(bytes), CellFormat::Plain | CellFormat::Binary)
        | (Cell::Text(bytes), CellFormat::Binary) => {
            write_json(&BASE64_STANDARD.encode(bytes), out);
        }
        (Cell::Text(bytes) | Cell::Blob(bytes), _) => {
            let text = str::from_utf8(bytes).map_err(|_| InvalidText)?;
            write_text(text, format, out);
        }
    }
    Ok(())
}

fn write_text(text: &str, format: CellFormat, out: &mut Vec<u8>) {
    match format {
        CellFormat::Integer | CellFormat::Json
            if serde_json::from_str::<IgnoredAny>(text).is_ok() =>
        {
            write_compact(text, out);
        }
        CellFormat::Padded => write_json(text.trim_end_matches(' '), out),
        CellFormat::SpacedTime if text.starts_with("0000-00-00") => write_json(&(), out),
        CellFormat::SpacedTime if text.find(' ') == Some(10) => {
            write_json(&text.replacen(' ', "T", 1), out);
        }
        _ => write_json(text, out),
    }
}

/// Writes valid JSON without its spaces. Parsing and printing it would round long numbers.
fn write_compact(json: &str, out: &mut Vec<u8>) {
    let mut in_string = false;
    let mut is_escaped = false;
    for byte in json.bytes() {
        if byte == b'"' && !is_escaped {
            in_string = !in_string;
        }
        is_escaped = byte == b'\\' && !is_escaped;
        if in_string || !byte.is_ascii_whitespace() {
            out.push(byte);
        }
    }
}
