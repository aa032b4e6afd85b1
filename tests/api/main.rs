//! The admin API and its commands, as an operator and a connected host see them.

mod audit;
mod churn;
mod codes;
mod commands;
mod config;
mod discovery;
mod kinds;
mod labels;
mod limits;
mod live;
mod monitor;
mod names;
mod preconditions;
mod put;
mod read_only;
mod refusals;
mod reservations;
mod security;
mod state;
mod tls;
