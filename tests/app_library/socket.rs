//! The socket of an app that this test has started.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::Uid;

use crate::support::app_trace::AppTrace;
use crate::{APP_UID, Bench, CLOCK, User};

const SHELL_UID: u32 = 2000;

pub struct App {
    child: Child,
    token: String,
    name: String,
}

fn socket_names(pid: u32) -> Vec<String> {
    let table = std::fs::read("/proc/net/unix").unwrap();
    let prefix = format!("@coretap.{pid}.");
    String::from_utf8_lossy(&table).lines().filter_map(|line| Some(line.split_once(&prefix)?.1.to_owned())).collect()
}

impl App {
    /// Returns once it has printed "waiting".
    pub fn start(mut command: Command) -> App {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert!(BufReader::new(child.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "waiting"));
        let (token, name) = socket_names(child.id())[0].split_once('.').map(|(a, b)| (a.into(), b.into())).unwrap();
        App { child, token, name }
    }

    fn of_steps(bench: &Bench, steps: &str) -> App {
        let mut command = bench.command(User::App, "./steps");
        command.args(steps.split(' '));
        App::start(command)
    }

    pub fn request(&self, settings: &str) -> String {
        format!("coretap 1 {}\n{settings}\n", self.token)
    }

    /// Connects as `uid`, and gives the first line of the answer.
    pub fn ask(&self, uid: u32, request: &str) -> (String, BufReader<UnixStream>) {
        let address = SocketAddr::from_abstract_name(format!("coretap.{}", self.child.id())).unwrap();
        // The kernel keeps a user for each thread.
        let connect = move || {
            rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
            UnixStream::connect_addr(&address).unwrap()
        };
        let mut stream = std::thread::spawn(connect).join().unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        // It may have refused us already.
        let _ = stream.write_all(request.as_bytes());
        let (mut stream, mut answer) = (BufReader::new(stream), String::new());
        stream.read_line(&mut answer).unwrap();
        (answer.trim_end().to_owned(), stream)
    }

    pub fn finish(&mut self) -> String {
        drop(self.child.stdin.take());
        let said = std::io::read_to_string(self.child.stdout.as_mut().unwrap()).unwrap();
        assert!(self.child.wait().unwrap().success(), "{said}");
        said
    }
}

impl Drop for App {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Reads until a section has come, asks for the end, and reads the rest.
fn record_a_section(mut stream: BufReader<UnixStream>) -> AppTrace {
    let mut bytes = Vec::new();
    while !bytes.ends_with(b"waiting") {
        bytes.push(stream.by_ref().bytes().next().unwrap().unwrap());
    }
    stream.get_mut().write_all(b"stop\n").unwrap();
    stream.read_to_end(&mut bytes).unwrap();
    AppTrace::of(&bytes)
}

#[test]
fn root_and_the_shell_user_record_with_the_token() {
    let bench = Bench::with_c();
    let mut app = App::of_steps(&bench, "serve wait unserve");
    assert_eq!((app.name.as_str(), app.token.len()), ("steps", 32));
    assert_ne!(app.token, App::of_steps(&bench, "serve wait").token);
    for uid in [0, SHELL_UID] {
        let settings = "events=task-clock\nperiod_ns=5000000\nmetric=half=cs/2\nhost_clock=-5,7,a,b\nfuture=1\n";
        let (answer, stream) = app.ask(uid, &app.request(settings));
        assert_eq!(answer, "ok");
        assert_eq!(app.ask(uid, &app.request("")).0, "error another host is recording this app");
        let trace = record_a_section(stream);
        assert!(trace.has_end && trace.sections[0].count(CLOCK) > 0);
        let (request, clock) = (trace.header.request.unwrap(), trace.header.host_clock.unwrap());
        assert_eq!((request.period_ns, &request.metrics[0][..]), (5_000_000, "half=cs/2"));
        assert_eq!((clock.offset_ns, clock.uncertainty_ns, &clock.device[..]), (-5, 7, "a,b"));
    }

    let (_, mut stream) = app.ask(0, &app.request("duration_ns=50000000\n"));
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    assert!(AppTrace::of(&bytes).has_end);
    assert_eq!(app.finish(), "unserve 0\n");
}

#[test]
fn another_uid_a_wrong_token_and_a_bad_request_are_refused() {
    let bench = Bench::with_c();
    let mut app = App::of_steps(&bench, "serve wait");
    let refused = |uid, request: &str, words: &str| {
        let (answer, stream) = app.ask(uid, request);
        assert!(answer.starts_with("error ") && answer.contains(words), "{answer}");
        assert_eq!(std::io::read_to_string(stream).unwrap(), "");
    };
    refused(APP_UID + 1, &app.request(""), "not uid 10124");
    refused(APP_UID, &app.request(""), "not uid 10123");
    refused(SHELL_UID, &format!("coretap 1 {}\n\n", "0".repeat(32)), "the token is wrong");
    refused(SHELL_UID, "coretap 1 \n\n", "the token is wrong");
    refused(SHELL_UID, "GET / HTTP/1.0\n\n", "version 1");
    refused(SHELL_UID, &"x".repeat(20_000), "past the limit");
    refused(SHELL_UID, &app.request("events=nonsense\n"), "unknown event");
    refused(SHELL_UID, &app.request("period_ns=1\n"), "period");
    std::fs::write(bench.path("events"), "mem").unwrap();
    refused(SHELL_UID, &app.request("events=sw, @events\n"), "no event file");
    assert_eq!(app.ask(SHELL_UID, &app.request("")).0, "ok");
    app.finish();
}

#[test]
fn a_host_that_vanishes_or_stalls_does_the_app_no_harm() {
    let bench = Bench::with_c();
    let mut app = App::of_steps(&bench, "serve wait distinct 100000 unserve start rss app.ctap stop");
    let (_, stream) = app.ask(0, &app.request(""));
    // Writes to it fail from here on, though the app has seen no end of input.
    stream.get_ref().shutdown(std::net::Shutdown::Read).unwrap();
    let _stalled = loop {
        if let (answer, stream) = app.ask(0, &app.request(""))
            && answer == "ok"
        {
            break stream;
        }
        std::thread::sleep(Duration::from_millis(20));
    };
    assert_eq!(app.finish(), "unserve 0\nstart 0\nstop 0\n");
}

#[test]
fn there_is_no_socket_unless_the_app_asks_and_a_host_waits_its_turn() {
    let bench = Bench::with_c();
    let mut app = App::of_steps(&bench, "start rss app.ctap serve wait unserve wait stop");
    assert!(app.ask(0, &app.request("")).0.contains("recording already"));
    app.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    assert!(BufReader::new(app.child.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "waiting"));
    assert!(!std::fs::read_to_string("/proc/net/unix").unwrap().contains(&format!("@coretap.{}", app.child.id())));
    assert_eq!(app.finish(), "stop 0\n");
}
