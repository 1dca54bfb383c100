//! What may stand between a command and the API server: a proxy, or a front end that sheds load.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Result, ensure};
use nodeport_lab::Run;
use serde_json::{Value, json};

use crate::fixture::{Fixture, documents, service};

/// Serves on the loopback of the fixture's host. `handle` gets each request's first line.
fn serve(handle: fn(&str, TcpStream) -> Result<()>) -> Result<SocketAddr> {
    let host = &Fixture::shared().host;
    let listener = host.enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                handle(head.first().map_or("", String::as_str), client)
            });
        }
    });
    Ok(address)
}

#[test]
fn https_proxy_yields_to_no_proxy_and_the_kubeconfigs_proxy_does_not() -> Result<()> {
    static TUNNELS: AtomicUsize = AtomicUsize::new(0);
    let proxy = serve(|request, client| {
        let lab = Fixture::shared();
        let target = lab.control_plane.server.address;
        ensure!(request.starts_with(&format!("CONNECT {target} ")));
        let server = lab.host.enter(|| Ok(TcpStream::connect(target)?))?;
        TUNNELS.fetch_add(1, Ordering::SeqCst);
        (&client).write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let relay = |mut from: &TcpStream, mut to: &TcpStream| {
            _ = io::copy(&mut from, &mut to);
            _ = to.shutdown(Shutdown::Both);
        };
        thread::scope(|scope| {
            scope.spawn(|| relay(&client, &server));
            relay(&server, &client);
        });
        Ok(())
    })?;
    let lab = Fixture::shared();
    let tunnels_after_a_command = |exempt: &str| -> Result<usize> {
        let mut nodeport = lab.nodeport()?;
        nodeport
            .env("HTTPS_PROXY", format!("http://{proxy}"))
            .env("NO_PROXY", exempt);
        Run::line(nodeport, "wait 30061 --for free")?.expect(0, &["can be allocated"])?;
        Ok(TUNNELS.load(Ordering::SeqCst))
    };
    let server = lab.control_plane.server.address.ip().to_string();
    assert_eq!(tunnels_after_a_command(&server)?, 0);
    let by_variable = tunnels_after_a_command("example.com")?;
    assert_ne!(by_variable, 0);

    let sandbox = lab.host.sandbox();
    let config = fs::read(sandbox.outside(&lab.control_plane.server.kubeconfig))?;
    let mut config: Value = serde_json::from_slice(&config)?;
    config["clusters"][0]["cluster"]["proxy-url"] = format!("http://{proxy}").into();
    let mut nodeport = lab.nodeport()?;
    nodeport
        .env(
            "KUBECONFIG",
            sandbox.write("kubeconfig-proxy", config.to_string())?,
        )
        .env("NO_PROXY", &server);
    Run::line(nodeport, "wait 30061 --for free")?.expect(0, &["can be allocated"])?;
    assert!(TUNNELS.load(Ordering::SeqCst) > by_variable);
    Ok(())
}

/// Answers with an empty list, or with 429. A real server cannot be made to shed chosen requests.
fn answer(mut client: TcpStream, is_shed: bool) -> Result<()> {
    let (code, body) = match is_shed {
        true => (
            429,
            json!({"kind": "Status", "status": "Failure", "code": 429, "message": "too many requests"}),
        ),
        false => (200, json!({"metadata": {}, "items": []})),
    };
    let body = body.to_string();
    let length = body.len();
    write!(
        client,
        "HTTP/1.1 {code} -\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
    )?;
    // Closing with the request's body unread would reset the connection.
    io::copy(&mut client, &mut io::sink())?;
    Ok(())
}

fn run_against(server: SocketAddr, line: &str) -> Result<Run> {
    let lab = Fixture::shared();
    let config = json!({
        "current-context": "busy",
        "contexts": [{"name": "busy", "context": {"cluster": "busy"}}],
        "clusters": [{"name": "busy", "cluster": {"server": format!("http://{server}")}}],
    });
    let name = format!("kubeconfig-busy-{}", server.port());
    let mut nodeport = lab.nodeport()?;
    nodeport.env(
        "KUBECONFIG",
        lab.host.sandbox().write(&name, config.to_string())?,
    );
    Run::of(
        nodeport.args(line.split(' ')),
        documents(&[service("web", &[30061])]),
    )
}

#[test]
fn a_busy_api_server_is_taken_neither_for_missing_rights_nor_for_a_pass() -> Result<()> {
    let sheds_wide_lists =
        serve(|request, client| answer(client, request.starts_with("GET /api/v1/services")))?;
    for line in ["check -f -", "explain 30061"] {
        run_against(sheds_wide_lists, line)?
            .expect(2, &["cannot list Services: too many requests"])?;
    }
    let sheds_dry_runs = serve(|request, client| answer(client, request.starts_with("POST")))?;
    run_against(sheds_dry_runs, "check -f -")?
        .expect(2, &["too many requests", "could not check 1 port"])
}
