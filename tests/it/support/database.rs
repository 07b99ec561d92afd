//! A fresh database for each test, reached without any of pitcher's own code.

use std::path::Path;

use diesel::connection::{Connection, DefaultLoadingMode, LoadConnection, SimpleConnection};
use diesel::row::{Field, Row};
use mysql_async::prelude::Queryable;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio_postgres::SimpleQueryMessage;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Sqlite,
    Postgres,
    Mariadb,
    Mysql,
}

impl Kind {
    pub fn name(self) -> &'static str {
        if self == Self::Mysql {
            "mysql"
        } else {
            self.pick("sqlite", "postgres", "mariadb")
        }
    }

    /// Returns the value for this database. MySQL gets the one for MariaDB.
    pub fn pick<T>(self, sqlite: T, postgres: T, mariadb: T) -> T {
        match self {
            Self::Sqlite => sqlite,
            Self::Postgres => postgres,
            Self::Mariadb | Self::Mysql => mariadb,
        }
    }
}

enum Client {
    Sqlite(diesel::SqliteConnection),
    Postgres(tokio_postgres::Client),
    Mariadb(mysql_async::Conn),
}

pub struct Db {
    pub kind: Kind,
    pub url: String,
    client: Mutex<Option<Client>>,
    runtime: Runtime,
}

impl Db {
    pub fn create(kind: Kind, folder: &Path) -> Self {
        let variable = format!("PITCHER_TEST_{}", kind.name().to_uppercase());
        match kind {
            Kind::Sqlite => Self::at(
                kind,
                &format!("sqlite:{}/{}.db", folder.display(), unique_name()),
            ),
            _ => Self::create_on(
                kind,
                &std::env::var(variable).expect("no server; run scripts/test"),
            ),
        }
    }

    pub fn create_on(kind: Kind, server: &str) -> Self {
        let (name, admin) = (
            unique_name(),
            Self::at(
                kind,
                &format!("{server}/{}", kind.pick("", "postgres", "mysql")),
            ),
        );
        admin.run(&format!("CREATE DATABASE {name}"));
        Self::at(kind, &format!("{server}/{name}"))
    }

    pub fn at(kind: Kind, url: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        Self {
            kind,
            url: url.to_owned(),
            client: Mutex::new(None),
            runtime,
        }
    }

    /// Opens another connection to the same database.
    pub fn another(&self) -> Self {
        Self::at(self.kind, &self.url)
    }

    pub fn port(&self) -> u16 {
        url::Url::parse(&self.url).unwrap().port().unwrap()
    }

    pub fn url_at(&self, port: u16) -> String {
        self.url
            .replace(&format!(":{}/", self.port()), &format!(":{port}/"))
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.try_run(sql)
            .unwrap_or_else(|error| panic!("{error} in {sql}"));
    }

    /// A failure drops the connection, and with it any open transaction.
    pub fn try_run(&self, sql: &str) -> Result<(), String> {
        self.query(sql, false).map(drop)
    }

    /// Returns each row as its cells with `|` between them.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.try_rows(sql)
            .unwrap_or_else(|error| panic!("{error} in {sql}"))
    }

    pub fn try_rows(&self, sql: &str) -> Result<Vec<String>, String> {
        self.query(sql, true)
    }

    /// Counts `rows`, which is a table and perhaps a WHERE clause.
    #[track_caller]
    pub fn count(&self, rows: &str) -> usize {
        self.rows(&format!("SELECT COUNT(*) FROM {rows}"))[0]
            .parse()
            .unwrap()
    }

    /// Returns whether there are any such rows. It is false while the table is missing or the
    /// server is away.
    pub fn has(&self, rows: &str) -> bool {
        self.try_rows(&format!("SELECT 1 FROM {rows} LIMIT 1"))
            .is_ok_and(|rows| !rows.is_empty())
    }

    fn query(&self, sql: &str, read: bool) -> Result<Vec<String>, String> {
        let mut slot = self.client.lock();
        let result = self.runtime.block_on(async {
            if slot.is_none() {
                *slot = Some(self.connect().await?);
            }
            slot.as_mut().unwrap().query(sql, read).await
        });
        if result.is_err() {
            *slot = None;
        }
        let join = |cells: Vec<Option<String>>| {
            cells
                .into_iter()
                .map(|cell| cell.unwrap_or("NULL".into()))
                .collect::<Vec<_>>()
                .join("|")
        };
        result
            .map(|rows| rows.into_iter().map(join).collect())
            .map_err(|error| format!("{error:#}"))
    }

    async fn connect(&self) -> anyhow::Result<Client> {
        Ok(match self.kind {
            Kind::Sqlite => {
                let mut connection =
                    diesel::SqliteConnection::establish(&self.url["sqlite:".len()..])?;
                connection.set_busy_timeout(std::time::Duration::from_secs(30));
                Client::Sqlite(connection)
            }
            Kind::Postgres => {
                let (client, driver) =
                    tokio_postgres::connect(&self.url, tokio_postgres::NoTls).await?;
                tokio::spawn(driver);
                Client::Postgres(client)
            }
            Kind::Mariadb | Kind::Mysql => Client::Mariadb(
                mysql_async::Conn::from_url(format!("{}?prefer_socket=false", self.url)).await?,
            ),
        })
    }
}

impl Client {
    async fn query(&mut self, sql: &str, read: bool) -> anyhow::Result<Vec<Vec<Option<String>>>> {
        let mut rows = Vec::new();
        match self {
            Self::Sqlite(connection) if !read => connection.batch_execute(sql)?,
            Self::Sqlite(connection) => {
                for row in
                    LoadConnection::<DefaultLoadingMode>::load(connection, diesel::sql_query(sql))?
                {
                    let row = row?;
                    let cell = |place| {
                        row.get(place)
                            .unwrap()
                            .value()
                            .map(|mut value| value.read_text().to_owned())
                    };
                    rows.push((0..row.field_count()).map(cell).collect());
                }
            }
            Self::Postgres(client) => {
                for message in client.simple_query(sql).await? {
                    if let SimpleQueryMessage::Row(row) = message {
                        rows.push(
                            (0..row.len())
                                .map(|place| row.get(place).map(str::to_owned))
                                .collect(),
                        );
                    }
                }
            }
            Self::Mariadb(connection) if !read => connection.query_drop(sql).await?,
            Self::Mariadb(connection) => {
                for row in connection.query::<mysql_async::Row, _>(sql).await? {
                    // A statement that SHOW PROCESSLIST quotes may have bytes that are not UTF-8.
                    let cell = |place| {
                        let bytes: Option<Vec<u8>> = row.get(place).unwrap();
                        Some(String::from_utf8_lossy(&bytes?).into_owned())
                    };
                    rows.push((0..row.len()).map(cell).collect());
                }
            }
        }
        Ok(rows)
    }
}

pub fn unique_name() -> String {
    format!("t{}", &uuid::Uuid::new_v4().simple().to_string()[..16])
}
