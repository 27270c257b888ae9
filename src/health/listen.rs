//! The HTTP server of `--listen`: one request for each connection, on a thread of its own.
//!
//! The number of clients is limited, and a new client displaces the oldest. So slow or silent
//! clients keep no other client waiting, and cannot use up the stream's descriptors.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ureq::http::StatusCode;

use crate::error::{Error, Result};
use crate::runtime::watchdog;

const MOST_CLIENTS: usize = 16;
const MOST_REQUEST_BYTES: usize = 16 << 10;
const MOST_HEADERS: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

pub const PLAIN: &str = "text/plain; charset=utf-8";

/// The status, the content type and the body.
pub type Page = (StatusCode, &'static str, String);

pub fn bind(address: &SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        Error::fatal(format!("cannot listen on {address}: {error}"))
            .fix("Give --listen an address of this machine, with a port that is free")
    })
}

/// Starts the server. `page` answers a GET of a path.
pub fn serve(
    address: &SocketAddr,
    page: impl Fn(&str) -> Page + Send + Sync + 'static,
) -> Result<()> {
    let listener = bind(address)?;
    log::info!("serving /metrics and /healthz on {}", listener.local_addr().unwrap_or(*address));
    let page = Arc::new(page);
    watchdog::spawn("listen", move || {
        let mut clients: VecDeque<Weak<TcpStream>> = VecDeque::new();
        loop {
            let Ok((client, _)) = listener.accept() else {
                std::thread::sleep(PAUSE_AFTER_FAILED_ACCEPT);
                continue;
            };
            clients.retain(|client| client.strong_count() > 0);
            if clients.len() >= MOST_CLIENTS
                && let Some(oldest) = clients.pop_front().and_then(|oldest| oldest.upgrade())
            {
                let _may_have_gone = oldest.shutdown(Shutdown::Both);
            }
            let client = Arc::new(client);
            clients.push_back(Arc::downgrade(&client));
            let page = page.clone();
            let _client_may_try_again =
                watchdog::spawn("client", move || drop(answer(&client, &*page)));
        }
    })
}

fn answer(mut client: &TcpStream, page: &impl Fn(&str) -> Page) -> io::Result<()> {
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let request = read_request(client)?;
    let method = request.as_ref().map(|(method, _)| method.as_str());
    let (status, content_type, body) = match (&request, method) {
        (Some((_, path)), Some("GET" | "HEAD")) => page(path),
        (Some(_), _) => (StatusCode::METHOD_NOT_ALLOWED, PLAIN, "Use GET.\n".into()),
        (None, _) => (StatusCode::BAD_REQUEST, PLAIN, "This is not HTTP, or too long.\n".into()),
    };
    let length = body.len();
    let body = if method == Some("HEAD") { "" } else { &body };
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n{body}"
    );
    client.write_all(reply.as_bytes())
}

/// Gives the method, and the path without its query.
fn read_request(mut client: &TcpStream) -> io::Result<Option<(String, String)>> {
    let mut bytes = vec![0; MOST_REQUEST_BYTES];
    let mut filled = 0;
    while let count @ 1.. = client.read(&mut bytes[filled..])? {
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..filled]) {
            Ok(httparse::Status::Partial) if filled < MOST_REQUEST_BYTES => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|path| path.split('?').next());
                return Ok(request.method.map(str::to_owned).zip(path.map(str::to_owned)));
            }
            Ok(httparse::Status::Partial) | Err(_) => break,
        }
    }
    Ok(None)
}
