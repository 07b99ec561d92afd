//! SQL that selects by key. Each part of a key is bound in its own type.

use super::catalogue::{Column, Shape};
use crate::db::{Bulk, Dialect, Sql, Value};
use crate::message::{Key, KeyPart};

fn value(part: &KeyPart) -> Value<'_> {
    match part {
        KeyPart::Int(number) => Value::Int(*number),
        KeyPart::Text(text) => text.as_ref().into(),
        KeyPart::Bytes(bytes) => bytes.as_ref().into(),
        KeyPart::Real(bits) => Value::Real(f64::from_bits(*bits)),
    }
}

impl Column {
    /// Casts the value and never the column, which would lose its index.
    fn bind<'a>(&self, sql: &mut Sql<'a>, part: &'a KeyPart) {
        match &self.cast {
            Some(cast) => sql.push("CAST(").bind(value(part)).push(" AS ").push(cast).push(")"),
            None => sql.bind(value(part)),
        };
    }
}

impl Shape {
    /// Every column, and then the row's version where the database has one.
    pub fn select<'a>(&self) -> Sql<'a> {
        // The aliases keep ORDER BY from meaning a column's cast.
        let read = |(place, column): (usize, &Column)| format!("{} AS pitcher_{place}", column.reader);
        let columns: Vec<_> = self.columns.iter().enumerate().map(read).collect();
        let version = if self.dialect == Dialect::Postgres { ", xmin" } else { "" };
        Sql::raw(format!("SELECT {}{version} FROM {}", columns.join(", "), self.quoted))
    }

    pub fn key_list(&self, suffix: &str) -> String {
        let columns: Vec<_> = self.key_columns().map(|column| format!("{}{suffix}", column.quoted)).collect();
        columns.join(", ")
    }

    /// Appends `key columns OPERATOR key`, in key order.
    pub fn compare<'a>(&self, sql: &mut Sql<'a>, operator: &str, key: &'a Key) {
        if self.dialect != Dialect::Mysql {
            sql.push("(").push(&self.key_list("")).push(") ").push(operator).push(" ");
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

    pub fn select_by_keys<'a>(&self, keys: &[&'a Key], lock: bool) -> Vec<Sql<'a>> {
        let mut select = self.select();
        select.push(&self.index_hint());
        let mut queries = self.by_keys(&select, keys);
        if lock && self.dialect != Dialect::Sqlite {
            queries.iter_mut().for_each(|query| _ = query.push(" FOR UPDATE"));
        }
        queries
    }

    /// A scan would wait for the lock of every row, such as one that is not committed yet.
    pub fn index_hint(&self) -> String {
        match self.dialect {
            Dialect::Mysql => format!(" FORCE INDEX ({})", self.dialect.quote(&self.key_index)),
            _ => String::new(),
        }
    }

    /// `head WHERE` the key is one of `keys`, as often as it takes to cover them.
    pub fn by_keys<'a>(&self, head: &Sql<'a>, keys: &[&'a Key]) -> Vec<Sql<'a>> {
        let mut head = head.clone();
        if self.dialect == Dialect::Postgres {
            match self.key.len() {
                1 => self.arrays(head.push(" WHERE ").push(&self.key_list("")).push(" = ANY("), keys),
                _ => self.arrays(
                    head.push(&format!(" WHERE ({}) IN (SELECT * FROM unnest(", self.key_list(""))),
                    keys,
                ),
            };
            head.push(&")".repeat(self.key.len().min(2)));
            return vec![head.replanned()];
        }
        let values =
            if self.dialect == Dialect::Sqlite && self.key.len() > 1 { "SELECT * FROM (VALUES " } else { "" };
        head.push(&format!(" WHERE ({}) IN ({values}", self.key_list("")));
        let statement = |piece: &[&'a Key]| {
            let mut sql = head.clone();
            for (place, key) in piece.iter().enumerate() {
                self.tuple(sql.push(if place == 0 { "" } else { ", " }), key);
            }
            sql.push(if values.is_empty() { ")" } else { "))" });
            sql
        };
        Bulk::pieces(keys).map(statement).collect()
    }

    /// Appends a PostgreSQL array for each key column, with commas between.
    pub fn arrays<'a>(&self, sql: &mut Sql<'a>, keys: &[&'a Key]) {
        for (place, column) in self.key_columns().enumerate() {
            let parts = keys.iter().map(|key| value(&key.parts()[place])).collect();
            sql.push(if place == 0 { "" } else { ", " }).bind(Value::Array(parts));
            if let Some(cast) = &column.cast {
                sql.push("::").push(cast).push("[]");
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
