//! One range of one file, to be moved.

use std::fs::File;
use std::io;

use rocewell_digest::Algorithm;
use rocewell_engine::Time;
use rocewell_fabric::Remote;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const JOBS_MAX: usize = 64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Direction {
    /// By WRITEs, of which the last carries `immediate`. While the file `is_cached`, it is read without a kernel worker.
    Send { to: Remote, immediate: Option<u32>, is_cached: bool },
    /// By READs.
    Fetch { from: Remote },
    /// From the staging memory, once the peer has filled all of it by one WRITE with this immediate.
    FromPutBuffer { immediate: u32 },
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum JobError {
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Disk(i32),
    #[error("a channel takes at most {} transfers at a time", JOBS_MAX)]
    Crowded,
    #[error("the channel is closing")]
    Closed,
}

/// It comes back as an event, unless its RDMA channel closes first. Dropping it can block.
pub struct Job {
    pub file: File,
    pub(crate) filesystem: u64,
    pub offset: u64,
    /// More than zero.
    pub length: u64,
    pub direction: Direction,
    /// The request that it answers, and how that wants the bytes digested.
    pub cookie: (Uuid, Option<Algorithm>),
    pub outcome: Result<(), JobError>,
    pub(crate) began: Time,
    /// Bytes that have no chunk yet, and those that are not on the wire yet.
    pub(crate) unissued: u64,
    pub(crate) unsent: u64,
    pub(crate) chunks: u32,
}

impl Job {
    pub fn new(
        (file, filesystem): (File, u64),
        offset: u64,
        length: u64,
        direction: Direction,
        cookie: (Uuid, Option<Algorithm>),
    ) -> Box<Self> {
        let (outcome, began, unissued, unsent) = (Ok(()), Time(0), length, length);
        Box::new(Self {
            file,
            filesystem,
            offset,
            length,
            direction,
            cookie,
            outcome,
            began,
            unissued,
            unsent,
            chunks: 0,
        })
    }

    pub(crate) fn failed(mut self: Box<Self>, error: JobError) -> Box<Self> {
        self.outcome = Err(error);
        self
    }
}
