-- Judges what the routers were told against what the storages hold in the end.
--
-- An acknowledged write may be missing for one reason: the disk of its master was destroyed, and
-- no other instance had the log up to that write. Crashes, failovers and partitions that leave the
-- files in place excuse nothing.

local history = {}

-- With these a router says that the function did not run.
local REFUSALS = {
    BUCKET_IS_LOCKED = true,
    MISSING_MASTER = true,
    NON_MASTER = true,
    NO_ROUTE_TO_BUCKET = true,
    RETRY_REFUSED = true,
    STORAGE_IS_DISABLED = true,
    TRANSFER_IS_IN_PROGRESS = true,
    WRONG_BUCKET = true,
}

local function is_unreplicated(record, receipt)
    return receipt.lsn > (record.salvaged[receipt.disk] or math.huge)
end

-- Returns how many rows each write has.
local function check_holdings(record, report)
    local owners, copies = {}, {}
    for name, holding in pairs(record.holdings) do
        local is_here = {}
        for _, bucket in ipairs(holding.buckets) do
            if owners[bucket.id] then
                report('bucket %d is doubled: on %s and %s', bucket.id, owners[bucket.id], name)
            end
            owners[bucket.id], is_here[bucket.id] = name, true
        end
        for _, row in ipairs(holding.rows) do
            if not is_here[row[2]] then
                report('write %d is on %s, which does not have bucket %d', row[3], name, row[2])
            end
            copies[row[3]] = (copies[row[3]] or 0) + 1
        end
    end
    for id = 1, record.bucket_count do
        if not owners[id] then
            report('bucket %d is lost', id)
        end
    end
    return copies
end

-- A lost update, a deleted row that has come back, or a copy that was made during a write each
-- change what a bucket's account and coins add up to. The loss of a whole transaction does not.
local function check_sums(record, report)
    for name, holding in pairs(record.holdings) do
        local sums = {}
        for _, row in ipairs(holding.purse) do
            sums[row[2]] = (sums[row[2]] or 0) + row[3]
        end
        for _, bucket in ipairs(holding.buckets) do
            local sum = sums[bucket.id] or 0
            if sum ~= record.bucket_sum then
                report(
                    'bucket %d on %s adds up to %d, not %d',
                    bucket.id,
                    name,
                    sum,
                    record.bucket_sum
                )
            end
            sums[bucket.id] = nil
        end
        for id in pairs(sums) do
            report('%s has coins or the account of bucket %d, but not the bucket', name, id)
        end
    end
end

-- Two owners at once show even if one has gone since: all nodes read the same clock, and a
-- bucket's writes may pass to another replicaset only with a higher generation.
local function check_succession(receipts, bucket, report)
    table.sort(receipts, function(a, b)
        return a.at < b.at
    end)
    for i = 2, #receipts do
        local before, after = receipts[i - 1], receipts[i]
        if before.replicaset ~= after.replicaset and after.generation <= before.generation then
            report(
                'bucket %d took a write on %s in generation %d after one on %s in generation %d',
                bucket,
                after.replicaset,
                after.generation,
                before.replicaset,
                before.generation
            )
        end
    end
end

-- `record` has `bucket_count`; `bucket_sum`; `writes`; `holdings`, by replicaset; and `salvaged`,
-- which gives for each destroyed disk the LSN up to which its log lives on. Returns violations
-- and counts.
function history.judge(record)
    local violations, by_bucket = {}, {}
    local counts =
        { acknowledged = 0, refused = 0, unknown = 0, lost_with_a_disk = 0, coins_deleted = 0 }
    local function report(format, ...)
        table.insert(violations, format:format(...))
    end
    local copies = check_holdings(record, report)
    check_sums(record, report)
    for _, write in ipairs(record.writes) do
        local found, receipt = copies[write.id] or 0, write.receipt
        local kind = receipt and 'acknowledged' or REFUSALS[write.error] and 'refused' or 'unknown'
        counts[kind] = counts[kind] + 1
        counts.coins_deleted = counts.coins_deleted + (receipt and not receipt.coin and 1 or 0)
        if found > 1 then
            report('write %d to bucket %d ran %d times', write.id, write.bucket, found)
        elseif found == 1 and kind == 'refused' then
            report('write %d was refused with %s, yet it ran', write.id, write.error)
        elseif found == 0 and write.error == 'RESULT_UNKNOWN' then
            report('write %d was said to have committed, and is lost', write.id)
        elseif found == 0 and receipt and is_unreplicated(record, receipt) then
            counts.lost_with_a_disk = counts.lost_with_a_disk + 1
        elseif found == 0 and receipt then
            local text = 'write %d to bucket %d is lost: %s acknowledged it at LSN %d'
            report(text, write.id, write.bucket, receipt.disk, receipt.lsn)
        end
        if receipt and not is_unreplicated(record, receipt) then
            by_bucket[write.bucket] = by_bucket[write.bucket] or {}
            table.insert(by_bucket[write.bucket], receipt)
        end
    end
    for bucket, receipts in pairs(by_bucket) do
        check_succession(receipts, bucket, report)
    end
    return violations, counts
end

return history
