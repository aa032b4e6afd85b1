//! `rocewell check`: whether this machine can run a config. It changes nothing.

mod devices;
mod encryption;
mod exports;
mod images;
mod listeners;
mod memory;
mod pools;
mod telemetry;

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rocewell_config::{Bucket, Config, Cores, Key, Layout, Name, Problem, Size, Source, Volume};
use rocewell_control::StateError;
use rocewell_engine::cpu;
use rocewell_volume::{Image, Place, RamHeader};
use rustix::fs::{Access, access};

use crate::CommandError;
use crate::manage::config_file;

#[derive(Default)]
pub struct Findings {
    facts: String,
    /// What works, but not as well as it could.
    advice: Vec<String>,
    pub problems: Vec<Problem>,
}

impl Findings {
    fn fact(&mut self, subject: &str, fact: impl Display) {
        self.facts += &format!("{subject:9} {fact}\n");
    }

    /// More about the last fact.
    fn detail(&mut self, detail: impl Display) {
        self.fact("", format_args!("  {detail}"));
    }

    fn advise(&mut self, advice: String) {
        if !self.advice.contains(&advice) {
            self.advice.push(advice);
        }
    }

    fn problem(&mut self, key: Key, cause: impl Display) {
        self.problems.push(key.problem(cause));
    }
}

pub fn run(path: Option<&Path>) -> Result<(), CommandError> {
    let source = Source::read(config_file::chosen(path).as_deref())?;
    let config = source.parse()?;
    let mut findings = examine(&config, &[])?;
    // Not for a restart, which cannot change the environment.
    telemetry::examine(&config, &mut findings);
    let Findings { facts, advice, problems } = findings;
    let advice = String::from_iter(advice.iter().map(|advice| format!("advice    {advice}\n")));
    write!(io::stdout(), "{facts}{advice}")?;
    source.refuse(problems)?;
    Ok(writeln!(io::stdout(), "ok")?)
}

/// `ram` is what a running appliance holds.
pub fn examine(file: &Config, ram: &[RamHeader]) -> Result<Findings, CommandError> {
    let (fatal_problems, mut findings) = (fatal_problems(file)?, Findings::default());
    let others = rocewell_control::examine_all(file, |config| {
        examine_machine(config, &mut findings).map(|()| std::mem::take(&mut findings.problems))
    })?;
    // A certificate of the file's is examined by both.
    let others = Vec::from_iter(others.into_iter().filter(|problem| !fatal_problems.contains(problem)));
    findings.problems = [fatal_problems, others, rocewell_control::hazards(file, ram)?].concat();
    Ok(findings)
}

fn examine_machine(config: &Config, findings: &mut Findings) -> Result<(), CommandError> {
    let is_running = is_locked(&config.state_dir);
    let user = if is_running { ", in use by a running appliance" } else { "" };
    findings.fact("state", format_args!("{}{user}", config.state_dir.display()));
    if let Err(cause) = can_fill(&config.state_dir) {
        findings.problem(Key::new("state_dir"), cause);
    }
    for (index, directory) in config.data_dirs.iter().enumerate() {
        if let Err(cause) = if directory.exists() { can_fill(directory) } else { Err(absent(directory)) } {
            findings.problem(Key::new("data_dirs").index(index), cause);
        }
    }
    findings.fact("admin", config.admin.listen);
    if !is_running && let Err(cause) = listeners::probe_tcp(config.admin.listen.0) {
        findings.problem(Key::new("admin").field("listen"), cause);
    }
    examine_cores(config, findings);
    let endpoints = listeners::examine(config, is_running, findings)?;
    encryption::examine(config, findings);
    let offline = pools::examine(config, findings);
    let established = rocewell_control::established_volumes(config)?;
    let is_expected = |volume: &Volume| is_expected(volume, &offline, &established);
    examine_volumes(config, &established, is_expected, findings);
    devices::examine(config, findings);
    images::examine(config, is_expected, findings);
    for problem in image_problems(config, |_| false) {
        match is_running {
            true => findings.advise(format!("the next start from a stop will be refused: {}", problem.cause)),
            false => findings.problems.push(problem),
        }
    }
    exports::examine(config, findings);
    for (index, Bucket { name, path, layout, .. }) in config.buckets.iter().enumerate() {
        findings.fact("bucket", format_args!("{name}: {}", path.display()));
        let verdict = match layout {
            Layout::Store => require_parent(config, path).and_then(|_| can_fill(path)),
            Layout::Files => fs::read_dir(path)
                .map(drop)
                .map_err(|error| format!("cannot read {}: {error}", path.display())),
        };
        if let Err(cause) = verdict {
            findings.problem(Key::new("bucket").index(index).field("path"), cause);
        }
    }
    memory::examine(config, &endpoints, is_running, findings);
    Ok(())
}

/// An appliance that starts during this moment waits it out.
fn is_locked(state_dir: &Path) -> bool {
    File::open(state_dir)
        .is_ok_and(|directory| matches!(directory.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// The problems with which `serve` does not start. With the others it serves what it can.
pub fn fatal_problems(config: &Config) -> Result<Vec<Problem>, StateError> {
    let mut problems = rocewell_control::state_problems(config)?;
    let (key, allowed, cores) = (Key::new("dataplane"), cpu::allowed(), cores(config));
    if let Some(core) = cores.iter().find(|core| !allowed.contains(core)) {
        let cause = format!("core {core} is not available to this process; choose from {allowed:?}");
        problems.push(key.field("cores").problem(cause));
    }
    problems.extend(memory::fatal_problem(config));
    Ok(problems)
}

/// A volume whose memory `is_kept` from before a restart does not read its image.
pub fn image_problems(config: &Config, is_kept: impl Fn(&Volume) -> bool) -> Vec<Problem> {
    let problem = |(index, volume): (usize, &Volume)| {
        let fits =
            |image: Image| image.check(volume.size.map_or(0, |size| size.0), volume.block_size.0 as u32);
        let error = Image::open(volume.preload.as_ref()?).and_then(fits).err()?;
        Some(Key::new("volume").index(index).field("preload").problem(error))
    };
    config.volumes.iter().enumerate().filter(|(_, volume)| !is_kept(volume)).filter_map(problem).collect()
}

/// The dataplane's CPUs. The default is the last, which the system's own work tends to reach least.
pub fn cores(config: &Config) -> Vec<usize> {
    match &config.dataplane.cores {
        Some(cores) => cores.as_slice().to_vec(),
        None => vec![cpu::allowed().pop().unwrap_or(0)],
    }
}

fn examine_cores(config: &Config, findings: &mut Findings) {
    let (cores, allowed) = (cores(config), cpu::allowed());
    findings
        .fact("cores", format_args!("{cores:?} of {} CPUs, idle {}", allowed.len(), config.dataplane.idle));
    if allowed.iter().all(|cpu| cores.contains(cpu)) {
        findings
            .advise("every CPU is a core, so control and the kernel must share them; leave one out".into());
    }
    for core in &cores {
        let list =
            fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"));
        let Some(threads) = list.ok().and_then(|list| list.parse::<Cores>().ok()) else { continue };
        let used: Vec<_> = threads.as_slice().iter().filter(|thread| cores.contains(thread)).collect();
        if used.len() > 1 {
            findings.advise(format!("cores {used:?} are threads of one physical core; choose separate ones"));
        }
    }
}

/// False for a pool's volume that has yet to be made, or whose pool is `offline`.
fn is_expected(volume: &Volume, offline: &[&Name], established: &[&Volume]) -> bool {
    volume.placed_in.as_ref().is_none_or(|pool| {
        !offline.contains(&pool) && (established.contains(&volume) || !pools::can_be_made(volume))
    })
}

fn examine_volumes(
    config: &Config,
    established: &[&Volume],
    is_expected: impl Fn(&Volume) -> bool,
    findings: &mut Findings,
) {
    for (index, volume) in config.volumes.iter().enumerate() {
        let Volume { name, backend, block_size, .. } = volume;
        let path = volume.path.iter().map(|path| format!(" {}", path.display()));
        let path = path.chain(volume.image_spec().map(|image| format!(" {image}")));
        let place = match &volume.placed_in {
            Some(pool) => format!("pool {pool}"),
            None => format!("{backend}{}", String::from_iter(path)),
        };
        let size = volume.size.map(|size| format!(" {size}")).unwrap_or_default();
        findings.fact("volume", format_args!("{name}: {place}{size}, blocks of {block_size}"));
        let unit =
            volume.path.as_ref().and_then(|path| Place::anywhere(path).ok()?.examine().ok()?.atomic_unit);
        if let Some(unit) = unit.filter(|unit| u64::from(*unit) < block_size.0 && !volume.read_only) {
            findings.detail(format_args!(
                "a power cut can tear an unacknowledged block: its disk writes {unit} bytes whole"
            ));
        }
        if let Some(path) = &volume.path
            && is_expected(volume)
            && let Err(cause) = can_open(config, volume, path, established.contains(&volume))
        {
            findings.problem(Key::new("volume").index(index).field("path"), cause);
        }
    }
}

fn absent(directory: &Path) -> String {
    format!("{} does not exist; make or mount it", directory.display())
}

/// `serve` makes the state directory and all above it, but no other parent.
fn require_parent<'a>(config: &Config, path: &'a Path) -> Result<&'a Path, String> {
    let parent = path.parent().unwrap_or(path);
    if parent.exists() || config.state_dir.starts_with(parent) { Ok(parent) } else { Err(absent(parent)) }
}

/// Whether `directory` can be written to, or made.
fn can_fill(directory: &Path) -> Result<(), String> {
    let existing = directory.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(directory);
    if !existing.is_dir() {
        return Err(format!("{} is not a directory", existing.display()));
    }
    access(existing, Access::WRITE_OK | Access::EXEC_OK).map_err(|error| {
        format!("cannot write in {}: {error}; choose another place, or another user", existing.display())
    })
}

fn can_open(config: &Config, volume: &Volume, path: &Path, established: bool) -> Result<(), String> {
    let shown = path.display();
    Err(match fs::metadata(path) {
        Ok(found) if found.is_file() && Size(found.len()) < volume.block_size => {
            format!("{shown} is smaller than one block; remove or restore it")
        }
        Ok(found) if found.is_file() || found.file_type().is_block_device() => {
            let rights = if volume.read_only { Access::READ_OK } else { Access::READ_OK | Access::WRITE_OK };
            let Err(error) = access(path, rights) else { return Ok(()) };
            format!("cannot open {shown}: {error}; give this user access")
        }
        Ok(_) => format!("{shown} is neither a file nor a block device"),
        Err(error) if error.kind() != io::ErrorKind::NotFound => format!("cannot reach {shown}: {error}"),
        Err(_) if established => format!("{shown} has gone, and is never made afresh; mount or restore it"),
        Err(_) if volume.size.is_none() => format!("{shown} does not exist; give a size to have it made"),
        Err(_) => return can_fill(require_parent(config, path)?),
    })
}
