//! `rocewell nettest`: tests the RoCE path to an appliance, by calls to its echo service.

pub mod fault;
mod measure;
pub mod probe;
mod report;

use std::time::Duration;

use clap::Args;
use rocewell::messaging::{Options, Path};
use rocewell::rpc::Url;
use rocewell_wire::roce::UDP_PORT;

use self::fault::Fault;
use self::probe::{Echo, Ways};
use self::report::Report;
use crate::client_flags::{Client, positive_seconds};
use crate::error::CommandError;

#[derive(Args, Debug)]
pub struct Arguments {
    /// The address of one of the appliance's direct listeners
    #[arg(value_name = "IP:PORT", value_parser = listener)]
    listener: Url,
    /// How long each measurement takes
    #[arg(long, default_value = "1", value_parser = positive_seconds)]
    seconds: Duration,
    /// How long to wait for an answer
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = positive_seconds)]
    timeout: Duration,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

fn listener(text: &str) -> Result<Url, String> {
    let url = format!("rpc://{}", text.strip_prefix("rpc://").unwrap_or(text));
    url.parse().map_err(|_| "use the IP address and port of a direct listener, such as 192.0.2.1:4430".into())
}

pub fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let mut report = Report::new(arguments.json);
    if let Err((check, fault)) = test(arguments, &mut report) {
        report.add(check, "could not be completed".into(), Some(fault));
    }
    report.finish()
}

/// An error is a check that ends the test, and its fault.
fn test(arguments: &Arguments, report: &mut Report) -> Result<(), (&'static str, Fault)> {
    let during = |check| move |fault| (check, fault);
    let (url, seconds) = (arguments.listener, arguments.seconds);
    let options = arguments.client.messaging_options().timeout(arguments.timeout);
    let mut echo = Echo::reach(url, &options).map_err(during("reachability"))?;
    let path = echo.path;
    report.add("reachability", format!("from {} by {}", path.local.ip(), echo.node.transport()), None);

    let options = options.source(path.local.ip());
    if echo.losses().is_some() && path.local.port() == UDP_PORT {
        check_sharing(url, &options, report);
    }
    let mtus = echo.largest_packets().map_err(during("mtu"))?;
    check_mtus(path, mtus, report);
    // The rest is measured with packets that do pass, and from the same port.
    drop(echo);
    let Some(mtu) = mtus.to.min(mtus.from) else { return Ok(()) };
    let mut echo = Echo::reach(url, &options.mtu_max(mtu)).map_err(during("loss"))?;
    measure::loss(&mut echo, seconds, report).map_err(during("loss"))?;
    measure::latency(&mut echo, seconds, report).map_err(during("latency"))?;
    measure::bandwidth(&mut echo, seconds, report).map_err(during("bandwidth"))?;
    echo.node.shutdown_client(&mut Vec::new());
    Ok(())
}

/// While the first connection has the RoCE port, as another process would find it.
fn check_sharing(url: Url, options: &Options, report: &mut Report) {
    match Echo::reach(url, options) {
        Ok(_) => report.add("sharing", "a second client on this address is answered too".into(), None),
        Err(fault) => {
            let summary = "only one client on this address at a time is answered".into();
            report.add("sharing", summary, Some(Fault::NotShared(fault.into())));
        }
    }
}

fn check_mtus(path: Path, mtus: Ways<Option<u32>>, report: &mut Report) {
    let in_words = mtus.map(|mtu| mtu.map_or("under 256".into(), |mtu| mtu.to_string()));
    let differs = (path.mtu != path.peer_mtu).then_some(Fault::MtusDiffer(path));
    report.figures("mtu", mtus);
    report.add("mtu", in_words.to_string(), Fault::of_mtus(path, mtus).or(differs));
}
