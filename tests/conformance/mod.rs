//! What every fabric must do, written once over `Host`.
//!
//! The system tests run these rules on the fabric that `FARLEAF_TEST_FABRIC` names, and the
//! simulator runs them on its own over many seeds. Each gets a fresh server with a pool of
//! [`POOL_BYTES`].

mod rig;
pub mod rules;

pub use rig::{POOL_BYTES, Rig};

/// Makes a test of each rule. `$run` is given the rule, an async function of a [`Rig`].
macro_rules! test_each_rule {
    ($run:path) => {
        $crate::conformance::test_each_rule! { $run:
            reads_give_back_what_was_written_at_any_size_and_place,
            a_verb_may_be_as_long_as_the_largest_block,
            a_batch_may_have_any_number_of_verbs,
            any_number_of_batches_may_be_in_flight,
            cas_swaps_only_what_it_expects_and_says_what_it_found,
            a_write_is_seen_whole_by_what_follows_it_and_a_cas_by_a_read,
            a_write_is_in_memory_once_a_later_verb_has_answered,
            no_word_is_ever_torn,
            cas_is_atomic_across_threads_and_sessions,
            a_lock_guards_what_is_written_under_it,
            background_tasks_need_no_one_to_wait_for_them,
            a_batch_with_a_verb_out_of_bounds_is_refused_whole_and_harms_nothing,
            an_abandoned_batch_runs_and_its_results_go_nowhere,
            closing_ends_the_batches_in_flight_and_refuses_later_ones,
            nothing_lands_once_a_session_is_finished
        }
    };
    ($run:path: $($rule:ident),*) => {
        $(#[test]
        fn $rule() {
            $run($crate::conformance::rules::$rule);
        })*
    };
}

pub(crate) use test_each_rule;
