//! An example server as a child process, and a blocking HTTP client.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Duration,
};

use ureq::http::{Request, Response};

use crate::Process;

/// A server process that has printed `Listening on URL`.
#[derive(Debug)]
pub struct Server {
    /// The process, for signals.
    pub process: Process,
    /// The server's base URL.
    pub url: String,
    /// The stdout lines that preceded `Listening on`, concatenated.
    pub startup_output: String,
}

impl Server {
    /// Starts `command` on a free port, and waits until it listens.
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::start(command.args(["--listen", "127.0.0.1:0"]).stdout(Stdio::piped()));
        let mut startup_output = String::new();
        for line in BufReader::new(process.0.stdout.take().unwrap()).lines().map(Result::unwrap) {
            match line.strip_prefix("Listening on ") {
                Some(url) => return Self { process, url: url.to_owned(), startup_output },
                None => startup_output += &line,
            }
        }
        panic!("{command:?} exited before it started listening");
    }

    /// Sends a request, and panics on a transport error or timeout.
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Response<String> {
        send(method, &format!("{}{path}", self.url), headers, body).unwrap()
    }

    /// Sends a GET without headers.
    pub fn get(&self, path: &str) -> Response<String> {
        self.send("GET", path, &[], "")
    }
}

/// Sends one request on a new connection, and reads the complete response, with a timeout of 20 s.
pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Result<Response<String>, ureq::Error> {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    let agent = config.timeout_global(Some(Duration::from_secs(20))).build().new_agent();
    let request = headers
        .iter()
        .fold(Request::builder().method(method).uri(url), |builder, &(name, value)| builder.header(name, value));
    let response = if method == "GET" { agent.run(request.body(())?) } else { agent.run(request.body(body)?) };
    let (head, mut body) = response?.into_parts();
    Ok(Response::from_parts(head, body.read_to_string()?))
}
