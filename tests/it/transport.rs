//! How bytes get there: forms, queries, client certificates, proxies, and TLS to the databases.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::support::*;

on_servers!(
    databases_are_reached_over_tls,
    a_server_with_a_version_1_certificate_is_reached
);

/// Starts an HTTPS gateway that demands a client certificate, in place of the world's.
#[expect(deprecated)]
fn demanding_gateway(world: &World) -> Gateway {
    certificates(world.folder.path());
    let certificate = |name| CertificateDer::from_pem_file(world.path(name)).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate("ca.pem")).unwrap();
    let clients = rustls::server::WebPkiClientVerifier::builder(Arc::new(roots))
        .build()
        .unwrap();
    let key = PrivateKeyDer::from_pem_file(world.path("server.key")).unwrap();
    let tls = rustls::ServerConfig::builder()
        .with_client_cert_verifier(clients)
        .with_single_cert(vec![certificate("server.pem")], key);
    let gateway = Gateway::start(Some(Arc::new(tls.unwrap())));
    world.gateway_is(&format!(
        "url = 'https://127.0.0.1:{}/send'\nca = 'ca.pem'",
        gateway.port
    ));
    gateway
}

#[test]
fn forms_and_queries_keep_row_text_as_text() {
    for (settings, method) in [
        ("format = 'form'", "POST"),
        ("format = 'query'", "GET"),
        ("format = 'query'\nmethod = 'PUT'", "PUT"),
    ] {
        let world = World::new(Kind::Sqlite);
        world.gateway_is(&format!(
            "{settings}\nbody = {{ text = '{{{{ msg }}}}', more = {{ n = 1 }} }}"
        ));
        world
            .source
            .run("INSERT INTO send_request VALUES (1, '', '50% 할인 & to=evil#\n+')");
        world.run("run-job pitch", 0);
        let request = &world.gateway.requests()[0];
        let expected =
            serde_json::json!({ "text": "50% 할인 & to=evil#\n+", "more": r#"{"n":1}"# });
        assert_eq!(
            (&*request.method, serde_json::json!(request.form())),
            (method, expected)
        );
    }
}

#[test]
fn a_client_certificate_is_checked_and_presented() {
    let world = World::new(Kind::Sqlite);
    let gateway = demanding_gateway(&world);
    world.insert(1..=3);
    world.gateway_is("client_cert = 'client.pem'\nclient_key = 'server.key'");
    assert_has(&world.run("run-job pitch", 2), &["does not fit"]);
    world.gateway_is("client_key = 'client.key'");
    world.run("run-job pitch", 0);
    gateway.assert_once(1..=3);
}

#[test]
#[ignore = "needs tinyproxy: run scripts/test"]
fn a_proxy_carries_http_and_https_and_its_refusal_sends_nothing() {
    let (world, proxy) = (
        World::new(Kind::Sqlite),
        Server::new("tinyproxy").started(&[]),
    );
    let through = |password: &str| {
        format!(
            "proxy = 'http://app:{password}@127.0.0.1:{}'\non_unknown = 'hold'",
            proxy.port
        )
    };
    world.gateway_is(&through("hunter22"));
    world.insert(1..=3);
    world.run("run-job pitch", 0);
    world.gateway.assert_once(1..=3);
    assert_has(&world.gateway.requests()[0].headers["via"], &["tinyproxy"]);

    let gateway = demanding_gateway(&world);
    world.gateway_is(&format!(
        "client_cert = 'client.pem'\nclient_key = 'client.key'\n{}",
        through("mistaken")
    ));
    world.insert(4..=6);
    assert!(!world.run("run-job pitch", 1).contains("mistaken"));
    world.gateway_is(&through("hunter22"));
    world.run("run-job pitch", 0);
    gateway.assert_once(4..=6);
}

/// Starts `server` with the `server.pem` and `server.key` in its folder, and makes a world on it.
fn world_with_tls(kind: Kind, server: Server) -> (Server, World) {
    let folder = server.folder.path();
    // PostgreSQL wants a key that only it can read.
    std::fs::set_permissions(
        folder.join("server.key"),
        std::fs::Permissions::from_mode(0o600),
    )
    .unwrap();
    let _ = std::process::Command::new("chown")
        .arg("nobody")
        .arg(folder.join("server.key"))
        .output();
    let [certificate, key] =
        ["server.pem", "server.key"].map(|name| folder.join(name).display().to_string());
    let options = kind.pick(
        vec![],
        vec![
            "--ssl=on".to_owned(),
            format!("--ssl_cert_file={certificate}"),
            format!("--ssl_key_file={key}"),
        ],
        vec![
            format!("--ssl-cert={certificate}"),
            format!("--ssl-key={key}"),
            "--performance-schema=ON".to_owned(),
        ],
    );
    let server = server.started(&options.iter().map(String::as_str).collect::<Vec<_>>());
    let source = Db::create_on(kind, &server.url());
    let repository = source.another();
    (
        server,
        World::of(source, repository, tempfile::tempdir().unwrap()),
    )
}

fn databases_are_reached_over_tls(kind: Kind) {
    let server = Server::database(kind);
    let folder = server.folder.path().to_owned();
    certificates(&folder);
    let (_server, world) = world_with_tls(kind, server);
    let encrypted = kind.pick(
        "",
        "(SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid())",
        "(SELECT VARIABLE_VALUE <> '' FROM performance_schema.session_status WHERE VARIABLE_NAME = 'Ssl_cipher')",
    );
    let with = |parameters: &str| {
        world.source_is(&format!(
            "url = '{}?{parameters}'\nwhere = \"{encrypted}\"",
            world.source.url
        ))
    };
    let (unverified, verified) = kind.pick(
        ("", ""),
        ("sslmode=require", "sslmode=verify-full&sslrootcert=ca.pem"),
        (
            "ssl-mode=REQUIRED",
            "ssl-mode=VERIFY_IDENTITY&ssl-ca=ca.pem",
        ),
    );
    world.insert(1..=1);
    with(unverified);
    world.run("run-job pitch", 0);
    world.insert(2..=2);
    with(verified);
    certificates(world.folder.path());
    assert_has(&world.run("run-job pitch", 1), &["certificate"]);
    std::fs::copy(folder.join("ca.pem"), world.path("ca.pem")).unwrap();
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=2);

    world.insert(3..=3);
    with(kind.pick("", "sslmode=disable", "ssl-mode=DISABLED"));
    assert_has(&world.run("run-job pitch", 0), &["nothing to do"]);
    world.source_is(&format!("url = '{}'", world.source.url));
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=3);
}

fn a_server_with_a_version_1_certificate_is_reached(kind: Kind) {
    let server = Server::database(kind);
    // Newer OpenSSL makes version 3 unless it is told, and older OpenSSL lacks the option.
    let script = "request='req -newkey rsa:2048 -nodes -subj /CN=db -keyout server.key'
        openssl $request -x509v1 -config /dev/null -out server.pem ||
          { openssl $request -out request && openssl x509 -req -in request -signkey server.key -out server.pem; }
        openssl x509 -in server.pem -noout -text";
    let made = std::process::Command::new("sh")
        .args(["-c", script])
        .current_dir(&server.folder)
        .output();
    assert_has(
        &String::from_utf8_lossy(&made.unwrap().stdout),
        &["Version: 1"],
    );
    let (_server, world) = world_with_tls(kind, server);
    world.insert(1..=1);
    if kind != Kind::Postgres {
        // The MySQL driver cannot read such a certificate.
        assert_has(&world.run("run-job pitch", 0), &["is not encrypted"]);
        return world.assert_delivered(1..=1);
    }
    let only_over = |version| {
        format!(
            "where = \"(SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()) = '{version}'\""
        )
    };
    world.source_is(&only_over("TLSv1.3"));
    world.run("run-job pitch", 0);
    world.insert(2..=2);
    world
        .source
        .run("ALTER SYSTEM SET ssl_max_protocol_version = 'TLSv1.2'");
    world.source.run("SELECT pg_reload_conf()");
    until("the setting holds", || {
        world.source.another().rows("SHOW ssl_max_protocol_version") == ["TLSv1.2"]
    });
    world.source_is(&only_over("TLSv1.2"));
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=2);
}

/// No real server starts with a key that does not fit its certificate, so this one only shakes
/// hands.
#[test]
#[expect(deprecated)]
fn a_postgres_server_must_hold_the_key_of_its_certificate() {
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        let world = World::new(Kind::Sqlite);
        certificates(world.folder.path());
        let other_key = PrivateKeyDer::from_pem_file(world.path("client.key")).unwrap();
        let identity = rustls::sign::CertifiedKey::new(
            vec![CertificateDer::from_pem_file(world.path("server.pem")).unwrap()],
            rustls::crypto::ring::sign::any_supported_type(&other_key).unwrap(),
        );
        let config = rustls::ServerConfig::builder_with_protocol_versions(&[version])
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(identity)));
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        world.set(
            "repository",
            &format!("url = 'postgres://app@{address}/app?sslmode=require'"),
        );
        let mut run = world.spawn("executions");
        let (mut socket, _) = listener.accept().unwrap();
        socket.read_exact(&mut [0; 8]).unwrap();
        socket.write_all(b"S").unwrap();
        let handshake = rustls::ServerConnection::new(Arc::new(config))
            .unwrap()
            .complete_io(&mut socket);
        assert!(handshake.is_err());
        assert_has(&run.exits(1), &["BadSignature"]);
    }
}
