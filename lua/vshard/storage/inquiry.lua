-- Asks other masters about buckets until src/bucket/recovery.rs has a verdict on each.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local parallel = require('vshard.parallel')
local peers = require('vshard.storage.peers')
local state = require('vshard.storage.state')
local testimony = require('vshard.storage.testimony')

local CONNECT_TIME = 1
local ANSWER_TIME = 3
local SYNC_TIME = 1
-- Upstream's storages take one request for each bucket, and this many are sent at once.
local UPSTREAM_WINDOW = 64

---@class vshard.Case
---@field id integer
---@field record vshard.Record
---@field peer? vshard.Testimony
---@field surveys vshard.Testimony[][]
---@field verdict? { action: string, status: vshard.BucketStatus?, owner: string?, reason: string? }

---@param link vshard.Link
---@param ids integer[]
---@return vshard.Testimony[]
local function question_ours(link, ids)
    local deadline = host.clock() + ANSWER_TIME
    local answer = peers.ask(link, deadline, 'bucket_testimony', ids, testimony.roster().digest)
    local knows_more = false
    for _, id in ipairs(host.lower(answer.replicasets) or {}) do
        knows_more = knows_more or not state.cluster:find(id)
    end
    for _, one in ipairs(answer.buckets) do
        local named = one.record and state.cluster:find(one.record.destination)
        if named then
            one.record.destination = named.id
        end
        one.knows_more = knows_more
    end
    return answer.buckets
end

---@param link vshard.Link
---@param ids integer[]
---@return vshard.Testimony[]
local function question_upstream(link, ids)
    local answers, is_any_there = {}, false
    for first = 1, #ids, UPSTREAM_WINDOW do
        local futures, deadline = {}, host.clock() + ANSWER_TIME
        for position = first, math.min(first + UPSTREAM_WINDOW - 1, #ids) do
            table.insert(futures, peers.start(link, 'recovery_bucket_stat', ids[position]))
        end
        for _, future in ipairs(futures) do
            future.link:wait_on(future, deadline)
        end
        for _, future in ipairs(futures) do
            local stat = peers.finish(future, deadline)
            is_any_there = is_any_there or stat ~= nil
            table.insert(answers, {
                record = stat and { status = stat.status, generation = stat.generation },
                is_busy = stat ~= nil and stat.is_transfering == true,
            })
        end
    end
    local is_unreplicated = is_any_there and not peers.sync(link, SYNC_TIME)
    for _, answer in ipairs(answers) do
        answer.is_unreplicated = is_unreplicated
    end
    return answers
end

---One replicaset's testimony on each of the cases.
---@param cases vshard.Case[]
---@param replicaset_id string
---@return vshard.Testimony[]
local function question(cases, replicaset_id)
    local replicaset, ids, answers = state.cluster:find(replicaset_id), {}, {}
    for position, case in ipairs(cases) do
        ids[position], answers[position] = case.id, { is_unknown = true }
    end
    if replicaset then
        answers = peers.with_master(replicaset, host.clock() + CONNECT_TIME, function(link)
            return (link.kind == 'ours' and question_ours or question_upstream)(link, ids)
        end)
    end
    for position = 1, #cases do
        answers[position].replicaset = replicaset and replicaset.id or replicaset_id
    end
    return answers
end

---Asks each replicaset about its cases at once, and hands `note` each testimony. A case that
---cannot get one waits.
---@param cases_by_replicaset table<string, vshard.Case[]>
---@param note fun(case: vshard.Case, answer: vshard.Testimony)
local function gather(cases_by_replicaset, note)
    local answers, failures = parallel(cases_by_replicaset, question)
    for id, cases in pairs(cases_by_replicaset) do
        local reason = failures[id]
            and ('replicaset %s cannot be asked: %s'):format(id, errors.describe(failures[id]))
        for position, case in ipairs(cases) do
            if reason then
                case.verdict = { action = 'wait', reason = reason }
            else
                note(case, answers[id][position])
            end
        end
    end
end

---Judges the open cases, and gathers what that asks for. Returns false once none is open.
---@param cases vshard.Case[]
---@return boolean
local function hold_round(cases)
    local by_peer, surveyed, witnesses = {}, {}, {}
    for _, case in ipairs(cases) do
        if not case.verdict then
            local verdict = native.judge(state.replicaset.id, case.record, case.peer, case.surveys)
            if verdict.action == 'ask_peer' then
                by_peer[case.record.destination] = by_peer[case.record.destination] or {}
                table.insert(by_peer[case.record.destination], case)
            elseif verdict.action == 'survey' then
                table.insert(case.surveys, {})
                table.insert(surveyed, case)
            else
                case.verdict = verdict
            end
        end
    end
    gather(by_peer, function(case, answer)
        case.peer = answer
    end)
    for id in pairs(surveyed[1] and state.cluster.replicasets or {}) do
        witnesses[id] = id ~= state.replicaset.id and surveyed or nil
    end
    gather(witnesses, function(case, answer)
        table.insert(case.surveys[#case.surveys], answer)
    end)
    return next(by_peer) ~= nil or surveyed[1] ~= nil
end

local inquiry = {}

---Nothing is working on the bucket, and its record is still the one that was judged.
---@param case vshard.Case
---@return boolean
function inquiry.still_stands(case)
    return not buckets.is_busy(case.id) and testimony.is_same(buckets.get(case.id), case.record)
end

---Returns the cases whose record may change, and why the first of the others must wait.
---@param ids integer[] Busy ones are left out.
---@return vshard.Case[], string?
function inquiry.hold(ids)
    local config, cases, decided, problem = state.config, {}, {}, nil
    for _, id in ipairs(ids) do
        local record = not buckets.is_busy(id) and buckets.get(id)
        if record and not native.statuses[record.status].is_writable then
            table.insert(cases, { id = id, record = record, surveys = {} })
        end
    end
    repeat
        local is_open = hold_round(cases)
    until not is_open
    -- A survey under the old config may have missed a replicaset.
    if state.config ~= config then
        return {}
    end
    for _, case in ipairs(cases) do
        if case.verdict.action == 'become' then
            table.insert(decided, case)
        elseif not problem and inquiry.still_stands(case) then
            local text = "bucket %d stays '%s': %s"
            problem = text:format(case.id, case.record.status, case.verdict.reason)
        end
    end
    return decided, problem
end

return inquiry
