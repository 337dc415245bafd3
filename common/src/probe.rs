//! Hooks by which the simulator counts rare paths and shows that each safety rule is needed.
//!
//! Without the `sim` feature, [`follows`] is the constant `true` and [`mark`] does nothing.

macro_rules! listed {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            /// Every variant, in order.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];
        }
    };
}

listed! {
    /// A safety rule that the simulator can take out.
    Rule {
        /// A redo record is replayed only if its checksum holds.
        RedoChecksum,
        /// A server replays a session's redo records before it calls the session finished.
        ReplayBeforeFinish,
        /// A free is ignored unless it names the block's present incarnation.
        FreeNamesIncarnation,
        /// A sweep runs only while no other session is open.
        SweepAlone,
        /// A restarted server goes on from the session and incarnation numbers in its pool.
        HighWaterMarks,
    }
}

listed! {
    /// A rare path. A campaign fails if it never takes one of these.
    Mark {
        /// A server replayed a redo record.
        RedoReplayed,
    }
}

#[cfg(feature = "sim")]
mod state {
    use std::cell::{Cell, RefCell};

    use super::{Mark, Rule};

    thread_local! {
        pub static BROKEN: Cell<Option<Rule>> = const { Cell::new(None) };
        pub static MARKS: RefCell<[u64; Mark::ALL.len()]> =
            const { RefCell::new([0; Mark::ALL.len()]) };
    }
}

/// Whether to follow `rule`: always, unless the simulator has taken it out on this thread.
#[inline(always)]
pub fn follows(rule: Rule) -> bool {
    #[cfg(feature = "sim")]
    return state::BROKEN.get() != Some(rule);
    #[cfg(not(feature = "sim"))]
    {
        let _ = rule;
        true
    }
}

/// Notes that this thread took a rare path.
#[inline(always)]
pub fn mark(mark: Mark) {
    #[cfg(feature = "sim")]
    state::MARKS.with_borrow_mut(|marks| marks[mark as usize] += 1);
    #[cfg(not(feature = "sim"))]
    let _ = mark;
}

/// Takes one rule out on this thread, or with `None` puts it back.
#[cfg(feature = "sim")]
pub fn take_out(rule: Option<Rule>) {
    state::BROKEN.set(rule);
}

/// How often this thread has taken a rare path.
#[cfg(feature = "sim")]
pub fn count(mark: Mark) -> u64 {
    state::MARKS.with_borrow(|marks| marks[mark as usize])
}
