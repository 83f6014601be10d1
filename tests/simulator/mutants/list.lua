-- Bugs that the simulator must catch. An edit is a file under src/, a place in it with one Rust
-- expression between `<<` and `>>`, and the expression to put there.

local SOURCE = 'storage/transfer/source.rs'
local DESTINATION = 'storage/transfer/destination.rs'
local COPY = 'storage/transfer/copy.rs'
local JOURNAL = 'storage/journal/mod.rs'
local KEYS = 'storage/journal/keys.rs'
local LATE = 'storage/collector/late.rs'
local VERDICT = 'storage/recovery/verdict.rs'
local OWNERSHIP = 'storage/ownership/mod.rs'
local CATCH_UP = 'storage/take_over/catch_up.rs'
local ELECTION = 'storage/election/mod.rs'
local RECEIPTS = 'storage/receipts/mod.rs'
local SWITCHOVER = 'storage/switchover/mod.rs'

local NO_SETTLING = {
    SOURCE,
    '<<self.replicas.settle_replicas(buckets, options.drain_timeout, deadline).await>>',
    'Ok(())',
}
local NO_FLUSH = { CATCH_UP, '<<self.host.flush_log().await>>', 'Ok(())' }
local IS_WRITING = '<<self.host.is_pending(None) || self.records.is_writing()>>'

return {
    -- Transfers.
    {
        name = 'The source does not wait for its own writes',
        {
            SOURCE,
            '<<self.records.drain(buckets, self.within(transfer, options.drain_timeout)).await>>',
            'vec![]',
        },
        { 'bucket/state.rs', 'Some(Sending | Sent) => <<references.writes > 0>>', 'false' },
    },
    { name = "The source does not wait for a former master's writes", NO_SETTLING },
    {
        name = 'The source does not wait for its replicas at all',
        NO_SETTLING,
        {
            SOURCE,
            '<<self.replicas.await_replicas(self.within(transfer, options.sync_timeout)).await>>?; '
                .. 'self.records.check_untouched',
            'Ok(())',
        },
    },
    {
        name = 'The destination calls the rows safe before its replicas have them',
        {
            DESTINATION,
            '<<self.replicas.await_replicas(self.host.after(timeout)).await>>',
            'Ok(())',
        },
    },
    {
        name = 'Row counts and checksums are not compared',
        { DESTINATION, '<<sent != received>>', 'false' },
    },
    {
        name = 'The source activates the copy before it records sent',
        {
            SOURCE,
            '<<self.records.set_status(*epoch, buckets, Status::Sent, None).await>>',
            [[return match receiver.activate().await {
                Ok(()) => self.records.set_status(*epoch, buckets, Status::Sent, None).await,
                Err(error) => self.unlock(transfer).await.and(Err(error)),
            }]],
        },
    },
    {
        name = 'The destination drops a verified copy when the source goes away',
        {
            DESTINATION,
            'if <<intake.step.get() == IntakeStep::Open>> {',
            'matches!(intake.step.get(), IntakeStep::Open | IntakeStep::Sealed)',
        },
    },
    {
        name = 'A transfer waits for a write to a bucket that is no longer locked',
        {
            'storage/records/mod.rs',
            'held.iter().any(|&id| '
                .. '<<self.status(id).ok().flatten().is_some_and(Status::is_writable)>>)',
            'false',
        },
    },
    {
        name = 'The collector does not wait for reads on replicas',
        { 'storage/collector/mod.rs', '<<answers.iter().any(|it| it.is_read(id))>>', 'false' },
    },

    -- Catching up, and recovery.
    {
        name = 'A new master does not catch up',
        { CATCH_UP, '<<self.catch_up_with_all().await>>', 'None' },
    },
    {
        name = 'Catch-up overlooks a change of _bucket that is being committed',
        { CATCH_UP, IS_WRITING, 'false' },
        NO_FLUSH,
    },
    {
        name = 'Catch-up overlooks rows that are being stored or deleted',
        { CATCH_UP, IS_WRITING, 'self.host.is_pending(None)' },
        NO_FLUSH,
    },
    {
        name = 'Catch-up does not ask the others again when an instance leaves the config',
        { CATCH_UP, '<<!self.context.is_at(&place)>>', 'false' },
        {
            CATCH_UP,
            '<<Some((id, result.err()?, false))>>',
            'self.replicas.others().contains(&id).then_some((id, result.err()?, false))',
        },
    },
    {
        name = 'Recovery is not told that a transfer is running',
        { VERDICT, 'if <<peer.is_busy>> {', 'false' },
    },
    {
        name = 'Recovery asks only the peer that the record names',
        { VERDICT, '<<evidence.surveys.len() < EMPTY_SURVEYS>>', 'false' },
    },
    {
        name = 'Recovery takes the replicasets in its config for all that there are',
        { VERDICT, '|witness| <<witness.knows_more>>', 'false' },
        { VERDICT, 'if <<peer.is_unknown>> =>', 'false' },
    },
    {
        name = 'Recovery trusts an owner whose replicas do not know that they own',
        { VERDICT, '<<self.is_unreplicated && !self.is_on_survivors>>', 'false' },
    },

    -- A restore.
    {
        name = 'A restored instance serves before it has compared its buckets',
        { OWNERSHIP, '(self.is_marked.get() || <<self.is_patient()>>)', 'false' },
    },
    {
        name = 'A restored instance ignores its mark',
        { OWNERSHIP, '(<<self.is_marked.get()>> || self.is_patient())', 'false' },
    },
    {
        name = 'A restored instance serves its old copies',
        { OWNERSHIP, '<<dispute.age == Age::Older>> || dispute.age == Age::Equal', 'false' },
    },
    {
        name = 'A restored master sends buckets before every other has answered',
        { SOURCE, '<<self.ownership.check_sole_owner(id)>>', 'Ok(())' },
    },
    {
        name = 'A restored master activates half a copy',
        { VERDICT, 'if <<evidence.may_be_partial>> =>', 'false' },
    },

    -- A dead master.
    {
        name = 'A master waits for its dead predecessor',
        { CATCH_UP, 'self.role.set_provisional(<<is_provisional>>)', 'false' },
    },
    {
        name = 'A provisional master gives a bucket away with no binding seal',
        { VERDICT, 'is_provisional && <<peer.is_firsthand && !peer.is_in_doubt>>', 'true' },
    },
    {
        name = 'A destination drops its copy on the word of a provisional master',
        { VERDICT, 'if <<peer.is_in_doubt || is_provisional && !peer.is_firsthand>>', 'false' },
    },
    {
        name = 'The source takes a bucket back after a binding seal',
        { SOURCE, '&& <<!transfer.is_bound.get()>>', 'true' },
    },
    {
        name = 'A garbage record is deleted before every replica has it',
        { 'storage/collector/mod.rs', 'if <<is_everywhere>> {', 'true' },
    },
    {
        name = "A source's questions keep the destination from activating its copy",
        { 'storage/recovery/mod.rs', '(<<keeps_copy>> ||', 'false' },
    },
    {
        name = 'The collector takes an uncommitted garbage record for replicated',
        {
            'storage/collector/mod.rs',
            'garbage.retain(|&id| <<!self.host.is_pending(Some(id))>>)',
            'true',
        },
    },

    -- Elections.
    {
        name = 'A leader counts itself as a quorum',
        {
            'storage/replication/replicas.rs',
            'Some(election) => <<self.await_quorum(election, deadline, job).await>>',
            'Ok(())',
        },
    },
    {
        name = 'A transfer does not outwait leases',
        { SOURCE, '<<self.leases.outwait_leases().await>>', '()' },
    },
    {
        name = 'A replica serves trusted reads with no lease',
        {
            'storage/replication/lease.rs',
            '<<self.host.now() < self.own_until.get()>>',
            'true',
        },
    },
    {
        name = 'A replica with no elections takes no lease',
        {
            'storage/replication/lease.rs',
            '<<!self.role.is_master()>> || self.host.term().is_some()',
            'false',
        },
    },
    {
        name = 'A master grants a lease to a replica that it does not wait for',
        { 'storage/replication/lease.rs', '<<holder != self.context.place().instance>>', 'false' },
    },

    -- Taking over, and switching over.
    {
        name = 'A new master takes writes before it has what a replica has',
        {
            'storage/take_over/mod.rs',
            'Reply::Final(theirs) if <<host.vclock().covers(theirs)>> => true',
            'true',
        },
    },
    {
        name = 'A new master does not wait for one that is still writing',
        { 'storage/take_over/mod.rs', 'Reply::Writing => <<false>>', 'true' },
    },
    {
        name = 'A switchover does not wait for writes to end',
        { SWITCHOVER, '<<self.resignation.await_calls(quiet_by).await>>', 'true' },
    },
    {
        name = 'A router reports that its direct writes have ended while they run',
        {
            'router/switchover.rs',
            'while writes.heard_of() == number && <<writes.has_marked()>>',
            'false',
        },
    },
    {
        name = 'A switchover does not wait for the leases of routers',
        { SWITCHOVER, '<<self.writers.await_writers(self.number.get(), quiet_by).await>>', 'true' },
    },
    {
        name = 'A switchover does not wait for the target to have everything',
        { SWITCHOVER, '<<self.await_target(target, deadline).await>>', 'Ok(())' },
    },
    {
        name = 'A switchover rolls back when the target does not answer',
        {
            SWITCHOVER,
            '<<self.ask_outcome(epoch, &target.id, host.after(LAST_STEP_TIME)).await>>',
            'Some(false)',
        },
    },

    -- Copies, the log and late writes.
    {
        name = 'A live copy does not wait for the writes that began before it',
        { JOURNAL, 'clear()?; <<await_visible(&self.reader.host).await>>', 'Ok(())' },
    },
    {
        name = 'A copy leaves out its last rounds',
        { COPY, '<<self.hand_over().await>>', 'Ok(())' },
    },
    {
        name = 'A round reads a row before its logged write is visible',
        { JOURNAL, '{ <<await_visible(&self.reader.host).await>>?; }', 'Ok(())' },
    },
    {
        name = 'A copy sends a row whose write may yet fail',
        { COPY, '<<host.await_commits().await>>', 'Ok(())' },
    },
    {
        name = 'A round sends a row whose write may yet fail',
        { KEYS, '<<host.await_commits().await>>', 'Ok(())' },
    },
    {
        name = 'A copy goes on after its backlog has overflowed',
        { KEYS, '<<Some(cause.to_owned())>>', 'None' },
    },
    {
        name = 'A stale reader overwrites what a round has sent',
        { COPY, 'chunk.may_be_stale && <<self.has_overtaken_reader>>', 'false' },
    },
    {
        name = "The destination's own jobs overrule the source",
        {
            COPY,
            'findings.retain(|it| <<theirs[&*it.key] != checksum(it.row.as_ref())>>)',
            'false',
        },
    },
    {
        name = 'The collector does not save the late writes that are still there',
        { LATE, '<<self.save_present(watch, changed, &gone).await>>', 'Ok(())' },
    },
    {
        name = 'The collector overlooks a write just before its deletion',
        { LATE, 'let is_late = <<are_named.contains(&position)>>', 'false' },
    },

    -- Reads and map-reduce.
    {
        name = "A read does not wait for its session's position",
        {
            'storage/reads/session.rs',
            '<<self.await_session(position, patience).await>>',
            'Ok(())',
        },
    },
    {
        name = "A session's read is served from a bucket that may have left",
        {
            'storage/reads/session.rs',
            'Some(status) if <<status.is_writable()>> &&',
            'status.is_readable()',
        },
    },
    {
        name = 'Map-reduce gets a reference while buckets are moving',
        { 'storage/reads/turns.rs', '(kind == Kind::Move || <<self.is_settled()>>)', 'true' },
    },
    {
        name = 'A transfer begins under a map-reduce reference',
        { 'storage/reads/turns.rs', '<<other.holding.get() == 0>>', 'true' },
    },
    {
        name = 'A transfer that arrives by replication voids no reference',
        {
            'storage/reads/turns.rs',
            '<<reference.foreign_moves != self.foreign_moves()>> ||',
            'false',
        },
        { 'storage/reads/turns.rs', 'if <<foreign_moves != self.foreign_moves()>> {', 'false' },
    },
    {
        name = 'A router runs map-reduce although the counts of buckets do not add up',
        { 'router/map/call.rs', 'is_none() && <<missing != 0>>', 'false' },
        { 'router/map/call.rs', 'wants_digest: <<true>>', 'false' },
    },
    {
        name = 'A view does not hide a bucket that arrives during a request',
        { 'storage/views/mod.rs', '<<old.is_none()>>.then_some(id)', 'false' },
    },
    {
        name = 'A view is served although the rows of one of its buckets are gone',
        { 'storage/views/mod.rs', '<<!is_here(id)>> ||', 'false' },
    },
    {
        name = 'A view is shared with a later scan although buckets have moved',
        { 'storage/views/mod.rs', '} else if <<is_shared>> {', 'false' },
    },

    -- Routers, the rebalancer and the bootstrap.
    {
        name = 'A batch of writes is sent again after its connection has broken',
        { 'router/batch.rs', '= (<<self.mode.is_write>>, peer.is_auto)', 'false' },
    },
    {
        name = 'Writes are retried like reads',
        { 'routing/retry.rs', 'Lost | TimedOut if <<attempt.is_write>>', 'false' },
    },
    {
        name = 'The search does not hear a master step down',
        {
            'routing/search.rs',
            'let claims = <<role.is_master || role.is_taking_over>>',
            'role.is_master || role.is_taking_over || member.claims',
        },
    },
    {
        name = 'Silence is taken for the death of the leader',
        { ELECTION, '(<<loss.is_refused>> && was_running)', 'true' },
    },
    {
        name = 'One refused connection is taken for the death of the leader',
        { ELECTION, '<<witnesses > size / 2>>', 'witnesses.max(size) > 0' },
    },
    {
        name = 'A leader that has announced its stop is taken for dead',
        { ELECTION, '<<loss.last_word == LastWord { term, life: Life::Running }>>', 'true' },
    },
    {
        name = 'A leader that is told to stop does not hand over',
        { 'storage/stop/mod.rs', 'if <<place.config.shutdown_switchover>>', 'false' },
    },
    {
        name = 'A repeat believes a receipt that is not committed',
        { RECEIPTS, '<<host.await_commits().await>>', 'Ok(())' },
    },
    {
        name = 'A commit that has outlasted its caller is forgotten',
        { RECEIPTS, '<<self.cleared_doubts.get() < self.doubts.get()>>', 'false' },
    },
    {
        name = 'A repeat does not wait for the first attempt',
        { RECEIPTS, '<<!self.running.borrow().contains(call)>>', 'true' },
    },
    {
        name = 'A rebalancer never stops',
        {
            'storage/rebalancer/placement.rs',
            '<<placement.instance.as_ref() == Some(&place.instance)>>',
            'placement.instance.as_ref() == Some(&place.instance) '
                .. '|| self.service.is_running()',
        },
    },
    {
        name = 'A bootstrap believes a master that has not caught up',
        { 'storage/bootstrap/mod.rs', '<<self.await_predecessors().await>>', 'Ok(())' },
    },
    {
        name = 'A bootstrap believes buckets that are not committed',
        { 'storage/bootstrap/mod.rs', '<<!self.host.is_pending(None)>>', 'true' },
    },
}
