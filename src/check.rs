//! `rocewell check`: whether this machine can run a config. It changes nothing.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rocewell_config::{Backend, Config, Hugepages, Key, Problem, Size, Source, Volume};
use rocewell_control::StateError;
use rocewell_engine::{cpu, mapping};
use rustix::fs::{Access, access};

use crate::Failure;

const MIB: u64 = 1 << 20;
/// Allowances for planning: one core's arena, and the three processes without their cores.
const CORE_BYTES: u64 = 64 * MIB;
const PROCESSES_BYTES: u64 = 32 * MIB;

pub fn run(path: Option<&Path>) -> Result<(), Failure> {
    let source = Source::read(path)?;
    let config = source.parse()?;
    let budget = Budget::of(&config);
    io::stdout().write_all(summary(&config, &budget).as_bytes())?;
    let mut problems = obstacles(&config)?;
    problems.extend(can_fill(&config.state_dir).err().map(|cause| Key::new("state_dir").problem(cause)));
    let established = rocewell_control::established_volumes(&config)?;
    for (index, volume) in config.volumes.iter().enumerate() {
        let cause = volume
            .path
            .as_ref()
            .and_then(|path| can_open(&config, volume, path, established.contains(&volume)).err());
        problems.extend(cause.map(|cause| Key::new("volume").index(index).field("path").problem(cause)));
    }
    problems.extend(budget.problem(&config));
    source.refuse(problems)?;
    Ok(writeln!(io::stdout(), "ok")?)
}

/// The problems with which `serve` does not start. With the others it serves what it can.
pub fn obstacles(config: &Config) -> Result<Vec<Problem>, StateError> {
    let mut problems = rocewell_control::state_problems(config)?;
    let (key, allowed, cores) = (Key::new("dataplane"), cpu::allowed(), cores(config));
    if let Some(core) = cores.iter().find(|core| !allowed.contains(core)) {
        let cause = format!("core {core} is not available to this process; choose from {allowed:?}");
        problems.push(key.field("cores").problem(cause));
    }
    // Not the free ones: a running or dying instance may hold what the next will get.
    if config.dataplane.hugepages == Hugepages::Require && meminfo("HugePages_Total").unwrap_or(0) == 0 {
        let pages = CORE_BYTES.div_ceil(mapping::huge_page_size().map_or(2 * MIB, |size| size as u64));
        let cause = format!(
            "no huge pages are reserved; run `sysctl vm.nr_hugepages={}`, or use \"auto\"",
            pages * cores.len() as u64
        );
        problems.push(key.field("hugepages").problem(cause));
    }
    Ok(problems)
}

/// The dataplane's CPUs. The default is the last, which the system's own work tends to reach least.
pub fn cores(config: &Config) -> Vec<usize> {
    match &config.dataplane.cores {
        Some(cores) => cores.as_slice().to_vec(),
        None => vec![cpu::allowed().pop().unwrap_or(0)],
    }
}

fn summary(config: &Config, budget: &Budget) -> String {
    let mut lines = vec![
        format!("state     {}", config.state_dir.display()),
        format!("admin     {}", config.admin.listen),
        format!(
            "cores     {:?}, idle {}, hugepages {}",
            cores(config),
            config.dataplane.idle,
            config.dataplane.hugepages
        ),
    ];
    lines.extend(
        config
            .listeners
            .iter()
            .map(|each| format!("listener  {}: {} on {}", each.name(), each.protocol, each.address)),
    );
    lines.extend(config.volumes.iter().map(|each| {
        let path = each.path.iter().map(|path| format!(" {}", path.display()));
        let extent: String = path.chain(each.size.map(|size| format!(" {size}"))).collect();
        format!("volume    {}: {}{extent}, blocks of {}", each.name, each.backend, each.block_size)
    }));
    lines.extend(config.exports.iter().map(|each| format!("export    {}: {}", each.name, each.nqn())));
    lines.push(format!(
        "memory    {}MiB: {}MiB of RAM volumes, and about {}MiB for the processes\n",
        budget.total().div_ceil(MIB),
        budget.volumes.div_ceil(MIB),
        budget.overhead / MIB
    ));
    lines.join("\n")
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
    let (shown, parent) = (path.display(), path.parent().unwrap_or(path));
    match fs::metadata(path) {
        Ok(found) if found.is_file() && Size(found.len()) < volume.block_size => {
            Err(format!("{shown} is smaller than one block; an existing file is never resized"))
        }
        Ok(found) if found.is_file() || found.file_type().is_block_device() => {
            let rights = if volume.read_only { Access::READ_OK } else { Access::READ_OK | Access::WRITE_OK };
            access(path, rights)
                .map_err(|error| format!("cannot open {shown}: {error}; give this user access"))
        }
        Ok(_) => Err(format!("{shown} is neither a file nor a block device")),
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(format!("cannot reach {shown}: {error}"))
        }
        Err(_) if established => {
            Err(format!("{shown} has gone, and is never made afresh; mount or restore it"))
        }
        Err(_) if volume.size.is_none() => {
            Err(format!("{shown} does not exist; give a size to have it made"))
        }
        Err(_) if parent.exists() || config.state_dir.starts_with(parent) => can_fill(parent),
        Err(_) => Err(format!("{} does not exist; make or mount it", parent.display())),
    }
}

/// The memory that the appliance needs once its RAM volumes are full.
struct Budget {
    volumes: u64,
    overhead: u64,
}

impl Budget {
    fn of(config: &Config) -> Self {
        let ram = config.volumes.iter().filter(|volume| volume.backend == Backend::Ram);
        Self {
            volumes: ram.filter_map(|volume| volume.size).fold(0, |sum, size| size.0.saturating_add(sum)),
            overhead: PROCESSES_BYTES + CORE_BYTES * cores(config).len() as u64,
        }
    }

    fn total(&self) -> u64 {
        self.volumes.saturating_add(self.overhead)
    }

    fn problem(&self, config: &Config) -> Option<Problem> {
        let limit = memory_limit().filter(|&limit| self.total() > limit)?;
        let ram = config.volumes.iter().enumerate().filter(|(_, volume)| volume.backend == Backend::Ram);
        let key = match ram.max_by_key(|(_, volume)| volume.size) {
            Some((largest, _)) => Key::new("volume").index(largest).field("size"),
            None => Key::new("dataplane").field("cores"),
        };
        let (needed, limit) = (self.total().div_ceil(MIB), limit / MIB);
        Some(key.problem(format!(
            "{needed}MiB of memory is needed and there is {limit}MiB; use less, or add memory"
        )))
    }
}

/// The machine's memory, or its container's limit if that is lower.
fn memory_limit() -> Option<u64> {
    let container =
        fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    meminfo("MemTotal").map(|kib| kib << 10).into_iter().chain(container).min()
}

fn meminfo(field: &str) -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}
