//! Runs the built binary as its users do. Each [`Site`] has its own directory and loopback address.
#![allow(unsafe_code)]

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group, set_parent_process_death_signal};
use serde_json::Value;
use tempfile::TempDir;

/// Far longer than anything takes, even on a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Listeners named `rdma` and `tcp` on port 4420 of the site's address.
pub const RDMA_LISTENER: &str =
    "[[listener]]\nname = 'rdma'\nprotocol = 'nvme-rdma'\naddress = '{ip}:4420'\n";
pub const TCP_LISTENER: &str = "[[listener]]\nname = 'tcp'\nprotocol = 'nvme-tcp'\naddress = '{ip}:4420'\n";
pub const DIRECT_LISTENER: &str =
    "[[listener]]\nname = 'direct'\nprotocol = 'direct'\naddress = '{ip}:4430'\n";
/// A 16 MiB RAM volume in an export for any host, both named `scratch`.
pub const SCRATCH: &str = "[[volume]]\nname = 'scratch'\nbackend = 'ram'\nsize = '16MiB'\n\
                           [[export]]\nname = 'scratch'\nvolumes = ['scratch']\nhosts = 'any'\n";

/// The private data with which an RDMA host asks for an admin queue of 32 entries.
pub const ADMIN_QUEUE_REQUEST: [u8; 8] = [0, 0, 0, 0, 32, 0, 31, 0];

/// A `[dataplane]` section.
pub fn one_core() -> String {
    format!("[dataplane]\ncores = [{}]\n", rocewell_engine::cpu::allowed()[0])
}

pub fn two_cores() -> String {
    let cpus = rocewell_engine::cpu::allowed();
    format!("[dataplane]\ncores = {:?}\n", cpus.get(..2).expect("this test needs two CPUs"))
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// Not in `/tmp`, which may be a tmpfs.
pub fn temporary_directory() -> TempDir {
    let parent = repository().join("target/tmp");
    fs::create_dir_all(&parent).unwrap();
    tempfile::tempdir_in(parent).unwrap()
}

/// The binary under test: the one that `ROCEWELL` names, or else this tree's.
pub fn program() -> &'static str {
    static PROGRAM: LazyLock<String> = LazyLock::new(|| {
        env::var("ROCEWELL")
            .or_else(|_| env::var("CARGO_BIN_EXE_rocewell"))
            .unwrap_or_else(|_| build_program())
    });
    &PROGRAM
}

/// Cargo does not tell a doc test where the binary is. Asking for a suite gets the one that `cargo test` has built.
fn build_program() -> String {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["test", "--quiet", "--no-run", "--test=serve", "--message-format=json-render-diagnostics"]);
    // Cargo set these for this test. Ring's build script watches them, and so would have everything built again.
    for (name, _) in
        env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    let output = cargo.current_dir(repository()).stderr(Stdio::inherit()).output().unwrap();
    let mut messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
    let binary = messages.find(|message| message["target"]["kind"][0] == "bin").expect("the build failed");
    binary["executable"].as_str().unwrap().to_owned()
}

pub fn rocewell() -> Command {
    let mut command = Command::new(program());
    command.stdin(Stdio::null());
    command
}

/// An address that no other test is likely to have, even in another copy of the tests.
pub fn loopback_address() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// After SIGSTOP the other threads go on serving until one has taken the signal, so this waits for them all.
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
    if signal == Signal::STOP {
        wait_for("every thread to stop", || is_frozen(pid).then_some(()));
    }
}

fn is_frozen(pid: u32) -> bool {
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().all(|thread| {
        fs::read_to_string(thread.path().join("status")).is_ok_and(|status| status.contains("(stopped)"))
    })
}

/// Also true of a process that nobody has reaped yet. Its sockets stay open until its last thread has gone.
pub fn has_ended(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .map_or(true, |status| status.contains("(zombie)") && status.contains("Threads:\t1\n"))
}

/// The standard error of a command that must have ended with status 1.
#[track_caller]
pub fn refusal(output: Output) -> String {
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{said}");
    said
}

/// The entry of a status list, such as `volumes`, that has this name.
#[track_caller]
pub fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

/// A config, its state and its files, which last through restarts of the appliance.
pub struct Site {
    pub ip: Ipv4Addr,
    directory: TempDir,
}

impl Site {
    pub fn new(parts: &[&str]) -> Self {
        let site = Self { ip: loopback_address(), directory: temporary_directory() };
        site.configure(parts);
        site
    }

    /// Writes the config: three lines that set `state_dir` and `[admin]`, then `parts` with `{ip}` filled in.
    /// Relative paths in it are in the site's directory.
    pub fn configure(&self, parts: &[&str]) {
        let text = format!("state_dir = 'state'\n[admin]\nlisten = '{{ip}}:9420'\n{}", parts.concat());
        fs::write(self.path("rocewell.toml"), text.replace("{ip}", &self.ip.to_string())).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        (self.ip, port).into()
    }

    /// What `rocewell bench` takes, for `transport` "rdma" or "tcp".
    pub fn url(&self, transport: &str, export: &str) -> String {
        format!("nvme+{transport}://{}/nqn.2026-12.io.rocewell:{export}", self.address(4420))
    }

    /// `rocewell serve` or `rocewell check` with this config.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = rocewell();
        command.arg(subcommand).arg("--config").arg(self.path("rocewell.toml"));
        command
    }

    /// A command that talks to this site's admin API.
    pub fn admin(&self, arguments: &[&str]) -> Output {
        let mut command = rocewell();
        command.args(arguments).arg("--admin").arg(format!("http://{}", self.address(9420)));
        command.arg("--token-file").arg(self.path("state/admin.token")).output().unwrap()
    }

    /// Starts the appliance, and waits until it is healthy.
    pub fn serve(&self) -> Appliance<'_> {
        let mut appliance = self.spawn();
        appliance.wait_until_healthy();
        appliance
    }

    /// Starts the appliance in a process group of its own. It dies with this thread, however that ends.
    pub fn spawn(&self) -> Appliance<'_> {
        self.spawn_as(self.command("serve"))
    }

    /// The same, with a `serve` command of the test's own.
    pub fn spawn_as(&self, mut command: Command) -> Appliance<'_> {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        // `tools/limits` names the list of a control group that caps the appliance's memory.
        let group = env::var_os("TEST_CGROUP_PROCS").map(|path| File::create(path).unwrap());
        let prepare = move || {
            group.as_ref().map_or(Ok(()), |mut group| group.write_all(b"0"))?;
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: plain system calls are safe between fork and exec.
        unsafe { command.pre_exec(prepare) };
        let child = command.stderr(log).process_group(0).spawn().unwrap();
        Appliance { site: self, supervisor: Supervisor { child, log: self.path("log") } }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// The status code and the body, which is a JSON string if it is not JSON. `None` if nothing answers.
    pub fn request(&self, method: &str, route: &str, token: Option<&str>) -> Option<(u16, Value)> {
        self.request_with(method, route, token, ())
    }

    /// With the token, for a request such as "POST volumes" that a kill may leave unanswered.
    pub fn try_send(&self, request: &str, body: &Value) -> Option<(u16, Value)> {
        let (method, route) = request.split_once(' ').unwrap();
        let token = fs::read_to_string(self.path("state/admin.token")).unwrap();
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.request_with(method, &format!("/api/v1/{route}"), Some(token.trim()), body)
    }

    fn request_with(
        &self,
        method: &str,
        route: &str,
        token: Option<&str>,
        body: impl ureq::AsSendBody,
    ) -> Option<(u16, Value)> {
        let mut request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("http://{}{route}", self.address(9420)));
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let settings = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = settings.timeout_global(Some(TIMEOUT)).build().new_agent();
        let mut response = agent.run(request.body(body).unwrap()).ok()?;
        let body = response.body_mut().read_to_string().ok()?;
        Some((response.status().as_u16(), serde_json::from_str(&body).unwrap_or(Value::String(body))))
    }
}

/// Waits for every listener: health needs only one.
pub fn serve(site: &Site) -> Appliance<'_> {
    let appliance = site.serve();
    appliance.status_when("the listeners", |status| {
        status["listeners"].as_array().unwrap().iter().all(|listener| listener["state"] == "listening")
    });
    appliance
}

/// A running appliance. Dropping it is `kill -9`, and prints its log if the test has failed.
pub struct Appliance<'a> {
    pub site: &'a Site,
    pub(crate) supervisor: Supervisor,
}

impl Appliance<'_> {
    pub fn wait_until_healthy(&mut self) {
        wait_for("health", || {
            assert_eq!(self.supervisor.child.try_wait().unwrap(), None, "the appliance ended");
            self.site.request("GET", "/healthz", None).filter(|(code, _)| *code == 200)
        });
    }

    /// With the token, if the site has it where it usually is.
    pub fn get(&self, route: &str) -> Value {
        let token = || fs::read_to_string(self.site.path("state/admin.token")).ok();
        let (code, body) =
            wait_for(route, || self.site.request("GET", route, token().as_deref().map(str::trim)));
        assert_eq!(code, 200, "{body}");
        body
    }

    pub fn status(&self) -> Value {
        self.get("/api/v1/status")
    }

    pub fn stats(&self) -> Value {
        self.get("/api/v1/stats")
    }

    #[track_caller]
    pub fn status_when(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || Some(self.status()).filter(&holds))
    }

    /// Of "supervisor", "control" or "dataplane".
    pub fn pid(&self, process: &str) -> u32 {
        wait_for(process, || self.status()["processes"][process].as_u64()) as u32
    }

    /// `kill -9` of "control" or "dataplane". Returns once its successor is healthy.
    pub fn crash(&self, process: &str) {
        let pid = self.pid(process);
        signal(pid, Signal::KILL);
        self.status_when("a successor", |status| {
            status["processes"][process] != pid && status["healthy"] == true
        });
    }

    /// `kill -9` of all three processes at once. Returns when they have ended.
    pub fn kill(&self) {
        let supervisor = self.supervisor.child.id();
        let children = fs::read_to_string(format!("/proc/{supervisor}/task/{supervisor}/children")).unwrap();
        kill_process_group(Pid::from_raw(supervisor as i32).unwrap(), Signal::KILL).unwrap();
        let pids =
            Vec::from_iter(children.split_whitespace().map(|pid| pid.parse().unwrap()).chain([supervisor]));
        wait_for("them to end", || pids.iter().copied().all(has_ended).then_some(()));
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the appliance to end", || self.supervisor.child.try_wait().unwrap())
    }

    /// SIGTERM, which must end in exit status 0.
    pub fn stop(mut self) {
        signal(self.supervisor.child.id(), Signal::TERM);
        assert_eq!(self.wait().code(), Some(0));
    }
}

pub(crate) struct Supervisor {
    child: Child,
    log: PathBuf,
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("The appliance's log:\n{}", fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}
