//! SQL that selects by key. Each part of a key is bound in its own type.

use super::schema::{Column, TableSchema};
use crate::db::{Bulk, Dialect, Sql, Value};
use crate::message::{Key, KeyPart};

fn value(part: &KeyPart) -> Value<'_> {
    match part {
        KeyPart::Int(number) => Value::Int(*number),
        KeyPart::Text(text) => text.as_ref().into(),
        KeyPart::Bytes(bytes) | KeyPart::Undecoded(bytes) => bytes.as_ref().into(),
        KeyPart::Real(bits) => Value::Real(f64::from_bits(*bits)),
    }
}

/// What goes before and after a bound value to give it a column's type. The value is cast and never
/// the column, which would lose its index. `detail` is the full type, or on MySQL the collation.
pub(super) fn cast(dialect: Dialect, type_name: &str, detail: &str) -> (String, String) {
    let to = |target: &str| ("CAST(".to_owned(), format!(" AS {target})"));
    match (dialect, type_name) {
        // Integers of any width compare as they are.
        (Dialect::Sqlite, _) | (Dialect::Postgres, "int2" | "int4" | "int8") => Default::default(),
        (Dialect::Postgres, _) => (String::new(), format!("::{detail}")),
        // MySQL would compare a number with text as two floats.
        (_, "decimal") => to(detail.split(' ').next().unwrap_or_default()),
        (_, "float") => to("FLOAT"),
        // It also cuts bound text down to 2^63 on the way to UNSIGNED.
        (_, "bigint" | "bit") if detail.contains("unsigned") || type_name == "bit" => (
            "CAST(CAST(".to_owned(),
            " AS DECIMAL(20)) AS UNSIGNED)".to_owned(),
        ),
        (_, name) if name.ends_with("binary") || name.ends_with("blob") => to("BINARY"),
        _ => match detail.split_once('_') {
            Some((charset, _)) => (
                "CONVERT(".to_owned(),
                format!(" USING {charset}) COLLATE {detail}"),
            ),
            None => Default::default(),
        },
    }
}

pub(super) enum KeyStatement<'a> {
    Select,
    Delete,
    /// With its assignments.
    Update(Sql<'a>),
}

impl Column {
    fn bind<'a>(&self, sql: &mut Sql<'a>, part: &'a KeyPart) {
        match part {
            KeyPart::Undecoded(_) if self.cast.0.is_empty() => {
                sql.push("CAST(").bind(value(part)).push(" AS TEXT)")
            }
            _ => sql.push(&self.cast.0).bind(value(part)).push(&self.cast.1),
        };
    }
}

impl TableSchema {
    pub fn has_versions(&self) -> bool {
        self.dialect == Dialect::Postgres && self.key_index.is_some()
    }

    /// How many cells come before the `extras` of a select.
    pub fn width(&self) -> usize {
        self.columns.len() + usize::from(self.has_versions())
    }

    /// Every column, then the row's version where it has one, then `extras`.
    pub fn select_list(&self, extras: &str) -> String {
        // The aliases keep ORDER BY from meaning a column's cast.
        let read =
            |(place, column): (usize, &Column)| format!("{} AS pitcher_{place}", column.reader);
        let columns: Vec<_> = self.columns.iter().enumerate().map(read).collect();
        format!(
            "SELECT {}{}{extras}",
            columns.join(", "),
            if self.has_versions() { ", xmin" } else { "" }
        )
    }

    pub fn select<'a>(&self, extras: &str) -> Sql<'a> {
        Sql::raw(format!("{} FROM {}", self.select_list(extras), self.quoted))
    }

    /// The condition that no part of a row's key is NULL.
    pub fn has_key(&self) -> String {
        let nullable = self.key_columns().filter(|column| column.nullable);
        nullable.fold("1 = 1".to_owned(), |all, column| {
            format!("{all} AND {} IS NOT NULL", column.quoted)
        })
    }

    pub fn key_list(&self) -> String {
        self.key_columns()
            .map(|column| column.quoted.as_str())
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub fn order(&self, direction: &str) -> String {
        self.key_columns()
            .map(|column| format!("{}{direction}", column.sorter))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Appends `key columns OPERATOR key`, in key order.
    pub fn compare<'a>(&self, sql: &mut Sql<'a>, operator: &str, key: &'a Key) {
        if self.dialect != Dialect::Mysql {
            sql.push("(")
                .push(&self.key_list())
                .push(") ")
                .push(operator)
                .push(" ");
            return self.tuple(sql, key);
        }
        // MySQL uses no index to compare rows, so this spells out `a > ? OR a = ? AND (b > ?)`.
        for (place, (column, part)) in self.key_columns().zip(key.parts()).enumerate() {
            sql.push("(").push(&column.quoted);
            if place + 1 < self.key.len() {
                column.bind(sql.push(&operator[..1]), part);
                column.bind(sql.push(" OR ").push(&column.quoted).push(" = "), part);
                sql.push(" AND ");
            } else {
                column.bind(sql.push(operator), part);
            }
        }
        sql.push(&")".repeat(self.key.len()));
    }

    /// Appends the condition for the row with this key.
    pub fn push_key_is<'a>(&self, sql: &mut Sql<'a>, key: &'a Key) {
        for (place, (column, part)) in self.key_columns().zip(key.parts()).enumerate() {
            column.bind(
                sql.push(if place == 0 { "" } else { " AND " })
                    .push(&column.quoted)
                    .push(" = "),
                part,
            );
        }
    }

    pub fn select_by_keys<'a>(
        &self,
        keys: &[&'a Key],
        condition: &Sql<'a>,
        lock: bool,
    ) -> Vec<Sql<'a>> {
        let mut queries = self.by_keys(&KeyStatement::Select, keys);
        for query in &mut queries {
            query.push(" AND ").append(condition).push(
                if lock && self.dialect != Dialect::Sqlite {
                    " FOR UPDATE"
                } else {
                    ""
                },
            );
        }
        queries
    }

    /// `action` on the rows with these keys, as often as it takes to cover them.
    pub fn by_keys<'a>(&self, action: &KeyStatement<'a>, keys: &[&'a Key]) -> Vec<Sql<'a>> {
        let (table, columns) = (&self.quoted, self.key_list());
        if let (Dialect::Mysql, Some(index)) = (self.dialect, &self.key_index) {
            return Bulk::pieces(keys)
                .map(|piece| self.joined_to_keys(action, index, piece))
                .collect();
        }
        let mut head = match action {
            KeyStatement::Select => self.select(""),
            KeyStatement::Delete => Sql::raw(format!("DELETE FROM {table}")),
            KeyStatement::Update(assignments) => Sql::raw(format!("UPDATE {table} SET "))
                .append(assignments)
                .clone(),
        };
        head.push(&format!(" WHERE ({columns}) "));
        let (open, close) = match self.dialect {
            Dialect::Postgres if self.key.len() == 1 => ("= ANY(", ")"),
            Dialect::Postgres => ("IN (SELECT * FROM unnest(", "))"),
            Dialect::Sqlite => ("IN (SELECT * FROM (VALUES ", "))"),
            Dialect::Mysql => ("IN (", ")"),
        };
        if self.dialect == Dialect::Postgres {
            self.arrays(head.push(open), keys);
            head.push(close);
            return vec![head.replanned()];
        }
        let statement = |piece: &[&'a Key]| {
            let mut sql = head.clone();
            for (place, key) in piece.iter().enumerate() {
                self.tuple(sql.push(if place == 0 { open } else { ", " }), key);
            }
            sql.push(close);
            sql
        };
        Bulk::pieces(keys).map(statement).collect()
    }

    /// For `IN (…)` MySQL may scan a small table, and would then lock all of it and wait for rows
    /// that are not committed yet. This join can only look each key up.
    fn joined_to_keys<'a>(
        &self,
        action: &KeyStatement<'a>,
        index: &str,
        keys: &[&'a Key],
    ) -> Sql<'a> {
        let table = &self.quoted;
        let mut sql = Sql::raw(match action {
            KeyStatement::Select => format!("{} FROM (", self.select_list("")),
            KeyStatement::Delete => format!("DELETE {table} FROM ("),
            KeyStatement::Update(_) => "UPDATE (".to_owned(),
        });
        for (row, key) in keys.iter().enumerate() {
            sql.push(if row == 0 {
                "SELECT "
            } else {
                " UNION ALL SELECT "
            });
            for (place, (column, part)) in self.key_columns().zip(key.parts()).enumerate() {
                column.bind(sql.push(if place == 0 { "" } else { ", " }), part);
                if row == 0 {
                    sql.push(&format!(" AS pitcher_key_{place}"));
                }
            }
        }
        let same =
            |(place, column): (usize, &Column)| format!("{} = pitcher_key_{place}", column.quoted);
        let same: Vec<_> = self.key_columns().enumerate().map(same).collect();
        let index = self.dialect.quote(index);
        sql.push(&format!(
            ") pitcher_keys STRAIGHT_JOIN {table} FORCE INDEX ({index}) ON {}",
            same.join(" AND ")
        ));
        if let KeyStatement::Update(assignments) = action {
            sql.push(" SET ").append(assignments);
        }
        sql
    }

    /// Appends a PostgreSQL array for each key column, with commas between.
    pub fn arrays<'a>(&self, sql: &mut Sql<'a>, keys: &[&'a Key]) {
        for (place, column) in self.key_columns().enumerate() {
            let parts = keys.iter().map(|key| value(&key.parts()[place])).collect();
            sql.push(if place == 0 { "" } else { ", " })
                .bind(Value::Array(parts));
            if !column.cast.1.is_empty() {
                sql.push(&column.cast.1).push("[]");
            }
        }
    }

    fn tuple<'a>(&self, sql: &mut Sql<'a>, key: &'a Key) {
        for (place, (column, part)) in self.key_columns().zip(key.parts()).enumerate() {
            column.bind(sql.push(if place == 0 { "(" } else { ", " }), part);
        }
        sql.push(")");
    }
}
