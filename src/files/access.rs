//! Reaching a bucket or a volume.

use std::net::SocketAddr;
use std::time::Duration;

use clap::Args;
use rocewell::block::{self, Disk};
use rocewell::object::Bucket;

use super::error::{At, Result};
use super::place::{Operand, Place};
use crate::client_flags::seconds;
use crate::connection::Connection;

#[derive(Args, Debug)]
#[command(next_help_heading = "Connecting")]
#[command(mut_arg("hostnqn", |flag| flag.default_value("nqn.2026-12.io.rocewell:client")))]
pub struct Access {
    #[command(flatten)]
    connection: Connection,
    /// How long to try to reach a volume again, once its connection has failed
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    reconnect: Duration,
    /// Another gateway of the volume. It may be repeated [default: for NVMe, those that discovery finds]
    #[arg(long = "gateway", value_name = "IP:PORT")]
    pub gateways: Vec<SocketAddr>,
    /// With s3+rdma: fail if RDMA does not work, and do not use HTTP for the data
    #[arg(long)]
    require_rdma: bool,
}

impl Access {
    pub fn open(&self, operand: &Operand) -> Result<Place> {
        Ok(match operand {
            Place::Path(path) => Place::Path(path.clone()),
            Place::Volume(url) => Place::Volume(url.clone()),
            Place::Object(url, key) => {
                let options =
                    self.connection.object_options()?.require_rdma(self.require_rdma && url.wants_rdma());
                Place::Object(Bucket::connect(&url.to_string(), &options).at(url)?, key.clone())
            }
        })
    }

    /// `nsid` takes the place of the flag's.
    pub fn disk(&self, url: &block::Url, nsid: Option<u32>) -> Result<Disk> {
        let options = self.connection.block_options().reconnect(self.reconnect);
        let options = self.gateways.iter().copied().fold(options, block::Options::gateway);
        Ok(Disk::open_with(&url.to_string(), &nsid.into_iter().fold(options, block::Options::nsid))?)
    }
}
