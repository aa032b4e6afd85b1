//! `rocewell support-bundle`. It gathers what it can, and its summary says what is missing and why.

mod secrets;

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use clap::Args;
use flate2::Compression;
use flate2::write::GzEncoder;
use rocewell_config::Source;
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::{Value, json};

use self::secrets::Secrets;
use super::admin::Api;
use super::failure::{Code, Failure};
use super::print;

const PACKAGE_CONFIG: &str = "/etc/rocewell/rocewell.toml";
const DIRECTORY: &str = "rocewell-support";
/// `check` looks at disks, which may have stalled.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(30);
const ROUTES: [(&str, &str); 7] = [
    ("status.json", "status"),
    ("config.toml", "config"),
    ("stats.json", "stats"),
    ("events.json", "events"),
    ("connections.json", "connections"),
    ("disconnects.json", "disconnects"),
    ("audit.json", "audit?limit=200"),
];

#[derive(Args)]
pub struct Bundle {
    /// The file to write, which must not exist [default: rocewell-support-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    api: Api,
}

/// A file's name, and its text or why there is none.
type Part = (&'static str, Result<String, String>);

impl Bundle {
    pub fn run(self) -> Result<(), Failure> {
        let now = SystemTime::now();
        let time = humantime::format_rfc3339_seconds(now).to_string();
        let path = self
            .output
            .unwrap_or_else(|| format!("{DIRECTORY}-{}.tar.gz", time.replace([':', '-'], "")).into());
        let api = self.api.or_config(Path::new(PACKAGE_CONFIG));
        let (config, is_remote) = (api.config_file(), api.place().is_ok_and(|place| !place.is_local));
        let mut parts = ask_appliance(&api);
        parts.extend(look_at_machine(config.as_deref(), is_remote));

        let running =
            parts.iter().find(|(name, _)| *name == "config.toml").and_then(|(_, text)| text.as_ref().ok());
        let secrets = Secrets::find(api.place().ok(), config.as_deref(), running);
        let missing =
            parts.iter().filter_map(|(name, text)| Some(format!("{name}: {}", text.as_ref().err()?)));
        let missing = Vec::from_iter(missing.map(|line| secrets.hide(&line)));
        let lacks = String::from_iter(missing.iter().map(|line| format!("It lacks {line}\n")));
        let kernel = fs::read_to_string("/proc/version").unwrap_or_default();
        parts.insert(
            0,
            ("summary.txt", Ok(format!("rocewell {} at {time}\n{kernel}{lacks}", env!("CARGO_PKG_VERSION")))),
        );

        let files = parts.into_iter().filter_map(|(name, text)| Some((name, secrets.hide(&text.ok()?))));
        write(&path, files, now).map_err(|error| {
            Failure::new(Code::Output, format_args!("cannot write {}: {error}", path.display()))
        })?;
        Ok(print(&match api.json {
            true => format!("{:#}\n", json!({ "path": path.to_string_lossy(), "missing": missing })),
            false => format!("Wrote {}\n{lacks}", path.display()),
        })?)
    }
}

/// An appliance that is frozen is waited for only once.
fn ask_appliance(api: &Api) -> Vec<Part> {
    let mut is_unreachable = false;
    let ask = |(name, route)| {
        if is_unreachable {
            return (name, Err("the appliance does not answer".to_owned()));
        }
        let answer = api
            .send("GET", route, None)
            .inspect_err(|failure| is_unreachable = failure.is(Code::Unreachable));
        let text = |answer| if let Value::String(text) = answer { text } else { format!("{answer:#}\n") };
        (name, answer.map(text).map_err(|failure| failure.to_string()))
    };
    ROUTES.map(ask).into()
}

fn look_at_machine(config: Option<&Path>, is_remote: bool) -> [Part; 3] {
    let config = config.ok_or("no config file is known; see --config".to_owned());
    let check = |config| output_of(Command::new("/proc/self/exe").arg("check").arg("--config").arg(config));
    [
        ("config-file.toml", config.clone().and_then(without_comments)),
        ("check.txt", config.and_then(check)),
        (
            "log.txt",
            if is_remote { Err("the appliance is on another machine".to_owned()) } else { journal() },
        ),
    ]
}

fn journal() -> Result<String, String> {
    let flags = ["--unit=rocewell", "--lines=2000", "--no-pager", "--quiet", "--output=cat"];
    let cause = match output_of(Command::new("journalctl").args(flags)) {
        Ok(text) if !text.trim().is_empty() => return Ok(text),
        Ok(_) => "the journal has nothing of the rocewell service that this user may read".to_owned(),
        Err(cause) => cause,
    };
    Err(format!("{cause}; if `rocewell serve` runs in the foreground, attach its standard error"))
}

/// A comment, or a file that is not valid, may hold anything.
fn without_comments(config: &Path) -> Result<String, String> {
    Source::read(Some(config))
        .and_then(|source| source.parse())
        .map_err(|_| "it is not valid; see check.txt")?;
    secrets::read_table(config).map(|table| table.to_string()).ok_or("it has just changed".to_owned())
}

/// All that it prints, however it ends.
fn output_of(command: &mut Command) -> Result<String, String> {
    let mut run = || -> io::Result<String> {
        let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
        let mut child =
            command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
        let (deadline, mut bytes, mut ending) = (Instant::now() + PROGRAM_TIMEOUT, Vec::new(), "");
        while child.try_wait()?.is_none() {
            if Instant::now() >= deadline {
                child.kill()?;
                ending = "It did not end in time.\n";
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        output.rewind()?;
        output.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned() + ending)
    };
    run().map_err(|error| format!("cannot run {}: {error}", command.get_program().display()))
}

fn write(
    path: &Path,
    files: impl Iterator<Item = (&'static str, String)>,
    time: SystemTime,
) -> io::Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let fill = || {
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        for (name, text) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()));
            archive.append_data(&mut header, Path::new(DIRECTORY).join(name), text.as_bytes())?;
        }
        archive.into_inner()?.finish()?.sync_all()
    };
    fill().inspect_err(|_| _ = fs::remove_file(path))
}
