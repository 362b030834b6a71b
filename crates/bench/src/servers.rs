//! Loopback servers, each a process pinned to core 0: this program's axum server, Varnish and nginx.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
};

use axum::{Router, routing::get, serve::ListenerExt};
use clap::ValueEnum;
use stampede_tests::{Process, find_free_port, wait_until};
use tempfile::TempDir;
use tower::Layer;
use tower_http::compression::CompressionLayer;
use tower_stampede::{Cache, Policy, StampedeLayer};

use crate::{
    bursts::ORIGIN_LATENCY,
    harness::build_runtime,
    peers,
    workload::{Origin, TTL},
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum App {
    #[value(name = "bare")]
    Uncached,
    ResponseCache,
    #[value(name = "ours")]
    Stampede,
    #[value(name = "ours-around-router")]
    StampedeAroundRouter,
    ResponseCacheGzip,
    #[value(name = "ours-gzip")]
    StampedeGzip,
}

pub fn serve(app: App, port: u16) {
    let origin = if matches!(app, App::ResponseCacheGzip | App::StampedeGzip) {
        Origin::new(64 << 10, &[])
    } else {
        Origin::standard()
    };
    let slow_handler = async move || {
        tokio::time::sleep(ORIGIN_LATENCY).await;
        origin.respond()
    };
    let (router, cache) = (peers::build_router(origin).route("/slow/{id}", get(slow_handler)), Cache::new());
    let router = match app {
        App::Uncached | App::StampedeAroundRouter => router,
        App::ResponseCache => peers::with_response_cache(router),
        App::Stampede => router.layer(peers::build_stampede_layer(&cache)),
        App::ResponseCacheGzip => peers::with_response_cache(router).layer(CompressionLayer::new()),
        App::StampedeGzip => router.layer(StampedeLayer::new(&cache).policy(Policy::ttl(TTL).compress())),
    };
    let calls = async move || ([("cache-control", "no-store")], origin.calls().get().to_string());
    let router: Router = router.route("/calls", get(calls)).with_state(());
    build_runtime()
        .block_on(async {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 1], port).into()).unwrap();
            let listener = socket.listen(8192).unwrap().tap_io(|socket| socket.set_nodelay(true).unwrap());
            match app {
                App::StampedeAroundRouter => {
                    axum::serve(listener, peers::build_stampede_layer(&cache).layer(router).into_make_service()).await
                }
                _ => axum::serve(listener, router.into_make_service()).await,
            }
        })
        .unwrap();
}

pub struct Server {
    pub port: u16,
    process: Process,
    upstream: Option<Box<Server>>,
    _directory: Option<TempDir>,
}

impl Server {
    pub fn start_axum(app: App) -> Self {
        let (port, name) = (find_free_port(), app.to_possible_value().unwrap());
        Self::start(
            build_pinned_command(std::env::current_exe().unwrap()).args(["serve", name.get_name(), &port.to_string()]),
            port,
            None,
            None,
        )
    }

    /// Starts Varnish with one pre-spawned thread for each connection of a burst.
    pub fn start_varnish() -> Self {
        let (port, upstream, directory) =
            (find_free_port(), Self::start_axum(App::Uncached), tempfile::tempdir().unwrap());
        let options = format!(
            "-F -j none -a 127.0.0.1:{port} -b 127.0.0.1:{} -T none -s malloc,256m -p listen_depth=8192 -p thread_pools=1 \
             -p thread_pool_min=2600 -p timeout_idle=60 -n",
            upstream.port
        );
        Self::start(
            build_pinned_command("varnishd").args(options.split(' ')).arg(directory.path().join("state")),
            port,
            Some(upstream),
            Some(directory),
        )
    }

    pub fn start_nginx() -> Self {
        let (port, upstream, directory) =
            (find_free_port(), Self::start_axum(App::Uncached), tempfile::tempdir().unwrap());
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 16384; }}
            http {{
                access_log off; keepalive_requests 100000000; open_file_cache max=1000; proxy_temp_path temp;
                proxy_cache_path cache keys_zone=zone:10m;
                server {{
                    listen 127.0.0.1:{port} backlog=8192;
                    location / {{ proxy_pass http://127.0.0.1:{}; proxy_cache zone; proxy_cache_lock on; }}
                }}
            }}",
            upstream.port
        );
        std::fs::write(directory.path().join("nginx.conf"), config).unwrap();
        Self::start(
            build_pinned_command("nginx").args(["-e", "error.log", "-c", "nginx.conf", "-p"]).arg(directory.path()),
            port,
            Some(upstream),
            Some(directory),
        )
    }

    fn start(command: &mut Command, port: u16, upstream: Option<Self>, directory: Option<TempDir>) -> Self {
        let process = Process::start(command.stdout(Stdio::null()).stderr(Stdio::null()));
        wait_until(&format!("{command:?} listens"), || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { port, process, upstream: upstream.map(Box::new), _directory: directory }
    }

    /// Returns the call count of the origin behind this server.
    pub fn fetch_origin_call_count(&self) -> usize {
        let mut socket = TcpStream::connect(("127.0.0.1", self.upstream.as_deref().unwrap_or(self).port)).unwrap();
        let mut response = String::new();
        socket.write_all(b"GET /calls HTTP/1.0\r\n\r\n").unwrap();
        socket.read_to_string(&mut response).unwrap();
        response.rsplit('\n').next().unwrap().parse().unwrap()
    }
}

impl Drop for Server {
    /// Sends SIGTERM, because Varnish does not stop its child process on SIGKILL.
    fn drop(&mut self) {
        self.process.send_signal("TERM");
        let _ = self.process.0.wait();
    }
}

fn build_pinned_command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin").args(["-c", "0"]).arg(program);
    command
}
