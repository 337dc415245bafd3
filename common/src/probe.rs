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
        /// A bucket counts only if its commit word's checksum holds.
        BucketChecksum,
        /// A bucket counts only if it belongs to the expected incarnation and key range.
        SealCheck,
        /// A whole node counts only if it has the expected incarnation.
        IncarnationCheck,
        /// A slot is written only if the last commit word shows it free.
        WriteOnlyFreeSlots,
        /// A heap's bytes are written only if the last commit word shows them free.
        WriteOnlyFreeBytes,
        /// Two leaves are merged only if one holds all their entries.
        MergeOnlyIfEntriesFit,
        /// A block that serves a second record gets a new tag.
        ReusedBlockGetsNewTag,
        /// A bucket's spill flag is committed before the spilled entry.
        FlagBeforeSpill,
        /// The flag is cleared only after the last spilled entry is gone.
        FlagOutlastsSpill,
        /// A writer that misses in a flagged bucket reads the rest of the leaf.
        WriterFollowsSpill,
        /// A scan drops a key that it sees in two buckets.
        ScanDropsDoubles,
        /// Buckets that are used together have equal stamps.
        EqualStamps,
        /// A record counts only if its tag and checksums hold.
        RecordChecksum,
        /// A matching fingerprint is never taken for a matching key.
        FingerprintIsNotEquality,
        /// A block on another server is read back before anything names it.
        ReadBack,
        /// A batch that keeps or hands over its lock ends in a READ.
        BatchEndsInData,
        /// A search that meets a dangling hint goes left, and then follows links.
        HintsMayDangle,
        /// A hint is dropped only if it names the dead incarnation.
        DropOnlyMatchingHint,
        /// A leaf's link and range count only if its header and every bucket agree.
        LinkOnlyFromWholeRead,
        /// A write of more than one word of a node is logged first.
        RedoBeforeRewrite,
        /// A redo record is voided before its lock is released.
        VoidRedo,
        /// Each node write in flight has a log slot of its own.
        OwnLogSlot,
        /// A node is frozen before its contents are copied to its neighbour.
        FreezeBeforeMerge,
        /// No bucket of a frozen leaf is valid.
        FrozenValidatesNothing,
        /// A frozen node is resolved under its own lock and its left neighbour's.
        ResolveUnderBothLocks,
        /// A frozen node is thawed only if its neighbour's link names that incarnation.
        ThawOnlyIfLinked,
        /// A merged node is freed only once the commit of its death is acknowledged.
        OnlyBurierFrees,
        /// A client that holds a lock only tries for another.
        SecondLockOnlyByTrying,
        /// Finding one's own session in a lock is not holding it.
        OwnSessionProvesNothing,
        /// A lock is taken over only when the server says its holder is finished.
        NoLockBrokenByClock,
        /// What is read under a lock counts as damage only if the lock's session outlasts the read.
        DamageOnlyUnderLiveLock,
        /// A group of readers closes before its READ is posted.
        GroupClosesBeforePost,
        /// No combined write is answered before its batch completes.
        GroupAnsweredAfterBatch,
        /// A put is absorbed only by the second put of its key that it sees commit.
        AbsorbedOnlyBySecondPut,
        /// No batch writes a key twice.
        OneWriteOfKeyInBatch,
        /// A queued put is absorbed along with another only if it queued before that one's first READ.
        AbsorbedOnlyIfQueuedFirst,
        /// A put is never absorbed by a compare-and-swap.
        OnlyPlainPutsAbsorb,
        /// A batch that fails ends its session.
        FailureEndsSession,
        /// A write whose outcome is unknown is not sent again.
        NeverResend,
        /// Opening a tree does not create it again after an unknown outcome.
        TreeCreatedOnce,
        /// After an unknown outcome, the new blocks are not freed.
        UnknownFreesNothing,
        /// An operation whose future is dropped is run to its end.
        DroppedFutureFinishes,
        /// A new tree is published in the session that has kept sweeps out since it was begun.
        PublishInBuildingSession,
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
        /// An update stays in its bucket.
        UpdateStaysInBucket,
        /// A reader that finds a record freed reads the bucket again.
        RereadAfterStaleRecord,
        /// The anchor is only ever given a root above the one that it has.
        RootOnlyGrows,
        /// A search that meets a frozen node resolves it before it goes on.
        ResolveFrozenFirst,
        /// A hint is added only once its split is committed.
        HintAfterSplit,
        /// A delete needs no new block.
        DeleteAllocatesNothing,
        /// A guard posts only through the session that took its lock.
        GuardUsesOwnSession,
        /// A replaced record is freed only once its commit is acknowledged.
        OldBlockOutlastsUnknown,
        /// A redo record's checksum covers its session.
        RedoNamesSession,
        /// A shared-memory session is finished only when its client no longer maps the pool.
        FinishOnlyUnmapped,
        /// A restarted server leaves a session unfinished while its client still maps the pool.
        AdoptMappedSessions,
        /// A decision is pending before any intent names it.
        PendingBeforeIntents,
        /// A decision moves on from committed only when all its intents are gone.
        DecisionOutlastsIntents,
        /// A decision's entry and sequence are never used twice.
        TicketUsedOnce,
        /// A writer passes a pending intent only after changing its decision.
        AbortByCompareAndSwap,
        /// A client whose commit was not acknowledged learns the outcome by trying to abort it.
        DoubtSettledByAbort,
        /// Keys that a transaction only read get intents too.
        ReadsGetIntents,
        /// A reader that finds a decision moved on reads the key again.
        RereadAfterDecisionMovedOn,
        /// A closure's error is returned only once its reads have been committed.
        ErrorCommitsItsReads,
        /// An expired entry is called absent only once it has been removed.
        ExpiredIsRemovedFirst,
        /// A reader that finds a pending intent's old value expired aborts the transaction.
        ExpiryAbortsPending,
        /// Where WRITEs may be placed out of order, each is read back before the next verb.
        FlushEachWrite,
        /// Where a READ may pass a CAS, it waits for the CAS to complete.
        FenceAfterCas,
        /// A write is on every mirror before it is posted to the primary.
        MirrorsFirst,
        /// A write to a mirror starts with a note of its node.
        NoteBeforeWrite,
        /// With several mirrors, a new block is on all of them before any of them names it.
        BlockEverywhereFirst,
        /// A client believes a READ or a CAS only if its lease holds after it has completed.
        LeaseAfterBatch,
        /// A lease counts from when it was asked for.
        LeaseFromRequest,
        /// A new primary admits nobody until its promises have run out.
        WaitOutPromises,
        /// A server that restarts assumes that it has just promised.
        RestartAssumesPromise,
        /// A server that restarts leads only under a new view, of itself alone.
        RestartForcesView,
        /// A primary sends a reply or a notice only when every follower has the changes before it.
        ReplyAfterMirrors,
        /// A session is finished only after the nodes that it was writing have been repaired.
        RepairBeforeFinish,
        /// A mirror fences a session before it is repaired.
        FenceBeforeRepair,
        /// A mirror replays and voids a session's redo records before it is repaired.
        ReplayBeforeRepair,
        /// A mirror that is promoted repairs the others for every note that any of them has.
        PromotedRepairs,
        /// The members of a new view agree on the journal's last batch.
        AgreeOnLastBatch,
        /// A joiner copies a word only over poison.
        FillOnlyPoison,
        /// A joiner poisons all that has been lent by the time that clients write to it.
        PoisonLateBlocks,
        /// A joiner takes no store to its heap until clients write to it too.
        PoisonOutlastsStores,
        /// A primary that has proposed a mirror serves without it only under a later view.
        ProposalBinds,
        /// A planned change waits for clients to finish their writes.
        DrainBeforeChange,
        /// A barrier takes from each session the blocks that were lent before its round.
        BarrierTakesLeases,
        /// A barrier waits for the writes that began before it.
        BarrierAwaitsWrites,
        /// At a barrier, a client names the blocks of its bulk loads, which the sweep then spares.
        LoadsAreSpared,
        /// A second barrier follows once the first has ended on every server.
        BarrierRunsTwice,
        /// While a sweep runs, clients reuse no block that they have freed.
        NoReuseDuringSweep,
        /// After a sweep, a tree's blocks are reused only once its name has been looked up again.
        ReuseOnlyInListedTree,
        /// A sweep's walk goes by key, and trusts a parent's hints only while they leave no gap.
        WalkByKey,
        /// A sweep frees a block only if it has not been lent again.
        ReapOnlyOlderBlocks,
        /// A sweep holds a node's lock while the server erases and frees it.
        ReapUnderLock,
        /// A node is frozen before its copy is linked.
        FreezeBeforeMove,
        /// The copy of a leaf gets a low fence of its own, since the old one is freed with the leaf.
        FenceMovesWithLeaf,
    }
}

listed! {
    /// A rare path. A campaign fails if it never takes one of these.
    Mark {
        /// A verb was run through the ready port.
        RanAtOnce,
        /// A full bucket spilled an entry.
        Spilled,
        /// A delete cleared a spill flag.
        SpillFlagCleared,
        /// A get read the rest of a leaf behind a flag.
        SpillFollowed,
        /// A get found its key in a bucket that its home pointed to.
        PointerFollowed,
        /// A get read its record along with its bucket.
        RecordGuessed,
        /// A put wrote its value where an earlier put's old value was.
        BlockReused,
        /// A bucket's free bytes were brought together.
        BucketCompacted,
        /// A leaf was laid out afresh, and did not split.
        LeafLaidOutAfresh,
        /// The entries of a leaf with slots moved to a packed leaf.
        LeafOutgrewSlots,
        /// A scan saw one key in two buckets.
        ScanSawKeyTwice,
        /// A scan read a leaf's records under its lock.
        ScanUnderLock,
        /// A get read a torn bucket.
        TornBucket,
        /// A whole node was read torn.
        TornNode,
        /// A node was read under its lock after torn reads.
        ReadUnderLock,
        /// A record was freed before it was read.
        StaleRecord,
        /// A fence was fetched from a record.
        LongFence,
        /// The cache named a node that had changed.
        StaleCache,
        /// The cache evicted a node.
        CacheEvicted,
        /// A search had to use the previous parent.
        HintInPreviousParent,
        /// A hint named a dead node.
        DanglingHint,
        /// A search found a link with no hint.
        HintRepaired,
        /// A search followed a link.
        LinkFollowed,
        /// A leaf split in two.
        LeafSplit,
        /// A run of puts split a leaf into three or more.
        LeafSplitManyWays,
        /// An inner node split.
        InnerSplit,
        /// A tree grew a level.
        RootGrown,
        /// A client found that another had grown the root.
        RootGrownByAnother,
        /// Two leaves merged.
        LeafMerged,
        /// Two inner nodes merged.
        InnerMerged,
        /// One call merged several stretches of leaves side by side.
        MergedInLanes,
        /// A node that straddled two parents was split where they meet.
        StraddlerCut,
        /// A transaction had an intent on each of its keys.
        IntentsPlaced,
        /// A get took a committed intent's new value.
        ReadThroughIntent,
        /// A get found that an intent's decision had moved on.
        DecisionMovedOn,
        /// A writer aborted a transaction that was in its way.
        TransactionAborted,
        /// A transaction that did not commit took its intents back.
        TransactionUndone,
        /// A commit was not acknowledged.
        CommitInDoubt,
        /// A sweep finished the transactions of clients that had gone.
        DecisionsSwept,
        /// An expired entry was removed.
        ExpiredRemoved,
        /// A writer looked for expired entries.
        Reaped,
        /// Several additions to a counter were made in one write.
        AdditionsCombined,
        /// A search met a frozen node.
        FrozenSeen,
        /// A helper thawed a node whose merge had not happened.
        Thawed,
        /// A helper buried a node whose merge had happened.
        BuriedByHelper,
        /// A commit named a new block on another server.
        BlockOnOtherServer,
        /// A node write waited for a log slot.
        WaitedForLogSlot,
        /// Two nodes that were locked together had one lock.
        SecondLockIsFirst,
        /// A try for a second lock failed.
        SecondLockBusy,
        /// A lock passed between two threads.
        LockHandedOver,
        /// A dead client's lock was taken over.
        LockTakenOver,
        /// A holder carried out queued puts.
        WritesCombined,
        /// A put saw another overwrite its key, and wrote nothing.
        PutAbsorbed,
        /// A get joined another's READ.
        ReadShared,
        /// A client lost a session.
        SessionLost,
        /// A commit's outcome was unknown.
        OutcomeUnknown,
        /// Frees were kept for a later session.
        FreeSentAgain,
        /// No server had a block to give.
        PoolFull,
        /// Another client created the same tree or catalog first.
        CreationLost,
        /// A dropped tree was freed.
        TreeDestroyed,
        /// A dropped operation went on in the background.
        FutureDropped,
        /// A sweep freed leaked blocks.
        LeakSwept,
        /// A server replayed a redo record.
        RedoReplayed,
        /// A client gave back its idle blocks because another had found the pool full.
        LeasesRecalled,
        /// A client stopped waiting for others to answer its recall.
        RecallGivenUp,
        /// A sweep freed leaked blocks while other clients were connected.
        LeakReaped,
        /// A barrier had to wait for a write.
        BarrierWaited,
        /// A round of upkeep lost a session, or was ended by another.
        RoundCutShort,
        /// A tree lost its name, and has yet to be freed.
        NameRemoved,
        /// A record was moved.
        RecordMoved,
        /// A leaf was moved.
        LeafMoved,
        /// An inner node was moved.
        InnerMoved,
        /// A server withheld part of its heap for a compaction.
        HeapCompacted,
        /// A client learnt that a node had been drained.
        NodeRetired,
        /// A mirror became the primary.
        MirrorPromoted,
        /// A server that had restarted became the primary.
        RestartedCopyLed,
        /// A primary went on without a mirror.
        MirrorDropped,
        /// A primary handed its place to a mirror.
        HandedOver,
        /// A joiner was given all that the primary holds.
        CopyMade,
        /// A joiner was lost part-way.
        JoinAbandoned,
        /// An image changed a follower's node.
        NodeRepaired,
        /// A member of a new view lacked the journal's last batch.
        LastBatchPassedOn,
        /// A batch completed while its client's lease had lapsed.
        LeaseLapsed,
        /// A client left a session because its group was about to change.
        SessionDrained,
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
