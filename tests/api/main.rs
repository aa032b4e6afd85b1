//! The admin API and its commands, as an operator and a connected host see them.

mod audit;
mod churn;
mod codes;
mod commands;
mod config;
mod kinds;
mod labels;
mod live;
mod monitor;
mod names;
mod preconditions;
mod put;
mod refusals;
mod security;
mod state;
