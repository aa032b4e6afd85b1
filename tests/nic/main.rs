//! The verbs path of the built binary, on each profile of the model NIC.

mod churn;
mod devices;
mod io;
mod model;
mod teardown;
mod without_model;

/// Declares a test of each scenario on each profile.
macro_rules! on_every_profile {
    ($($subject:ident::$scenario:ident,)*) => {
        on_every_profile!(@ connectx $($subject::$scenario)*);
        on_every_profile!(@ connectx8 $($subject::$scenario)*);
        on_every_profile!(@ broadcom $($subject::$scenario)*);
        on_every_profile!(@ e810 $($subject::$scenario)*);
    };
    (@ $profile:ident $($subject:ident::$scenario:ident)*) => {
        mod $profile {
            $(#[test]
            fn $scenario() {
                crate::$subject::$scenario(&support::model_nic::ModelNic::new(stringify!($profile)));
            })*
        }
    };
}

on_every_profile! {
    model::each_broken_rule_gets_the_hardwares_error_and_is_counted,
    io::one_core_reads_back_what_was_written,
    io::two_cores_read_back_what_was_written,
    churn::hosts_come_and_go_and_leave_nothing,
    churn::lost_hosts_cost_a_remaining_host_no_receive,
    churn::a_host_outlives_a_crowd_that_is_lost_at_once,
    teardown::a_listener_removed_under_load_gives_back_every_object,
    teardown::a_stop_under_load_is_clean,
}
