//! Alerts about a change of master: one that is held up, and writes that it has left behind.

use super::alert::{Alert, Name, counted, list};
use super::scene::{Member, Shard};
use crate::text::excerpt;

pub fn alerts(shard: &Shard) -> Vec<Alert> {
    let diverged = shard.members.iter().flat_map(|member| divergence(shard, member));
    held_up(shard).into_iter().chain(unreplicated(shard)).chain(diverged).collect()
}

fn held_up(shard: &Shard) -> Option<Alert> {
    let (master, awaited) = (shard.master()?, &shard.master_report()?.succession.awaited);
    let message = format!(
        "the new master {} takes no writes until it has the changes of {}",
        master.label,
        list(awaited.iter().map(|id| shard.label_of(id)))
    );
    let advice = "It passes within master_catch_up_timeout. If it is not a matter of moments, \
                  read box.info.replication on the new master.";
    let is_alone = shard.claimants().count() == 1;
    (is_alone && !awaited.is_empty()).then(|| Alert::new(Name::MissingMaster, message, advice))
}

fn unreplicated(shard: &Shard) -> Option<Alert> {
    let (master, report) = (shard.master()?, shard.master_report()?);
    let own = report.position.as_ref().filter(|own| own.serves)?;
    let lacks = |member: &Member| {
        let told = report.succession.lacks.iter().find(|(id, _)| id == member.id);
        let seen = member.report().and_then(|report| report.position.as_ref());
        // The master's own changes may have reached a replica between the two answers.
        let seen = seen.filter(|theirs| !theirs.serves).map(|theirs| {
            let number = own.number.unwrap_or(0);
            let newer = theirs.vclock.get(number).saturating_sub(own.vclock.get(number));
            own.vclock.lacks(&theirs.vclock) - newer
        });
        seen.max(told.map(|(_, count)| *count)).filter(|count| *count > 0)
    };
    let holders: Vec<_> = shard.members.iter().filter_map(|m| Some((m, lacks(m)?))).collect();
    let each =
        holders.iter().map(|(m, count)| format!("{} on {}", counted(*count, "change"), m.label));
    let mut message = format!("the master {} serves without {}", master.label, list(each));
    let withheld = report.succession.withheld;
    if withheld > 0 {
        message += &format!(", and withholds {} that left", counted(withheld as u64, "bucket"));
    }
    let advice = "Read box.info.replication on the master. If those changes cannot be applied, \
                  copy the rows that you need by hand, and replace the instance that has them.";
    let alert = Alert::new(Name::UnreplicatedWrites, message, advice);
    (!holders.is_empty() || withheld > 0).then(|| alert.about(holders.iter().map(|(m, _)| m.id)))
}

fn divergence(shard: &Shard, member: &Member) -> Vec<Alert> {
    let Some(report) = member.report() else { return Vec::new() };
    let conflicts = report.conflicts.iter().map(|(source, cause)| {
        let (label, cause) = (shard.label_of(source), excerpt(cause, 200));
        let message = format!("{} refuses the changes of {label}: {cause}", member.label);
        let advice = "Copy the rows that you need to the master, and replace the other instance.";
        Alert::new(Name::InstancesDiverged, message, advice).about([member.id, source])
    });
    let late = (report.succession.late > 0).then(|| {
        let message = format!(
            "{} of another instance reached {} after it began to take writes, \
             and may have overwritten newer rows",
            counted(report.succession.late, "change"),
            member.label
        );
        let advice = format!(
            "Compare the instances' rows, and replace a replica that differs. \
             Then call vshard.storage.dismiss_late_changes() on {}.",
            member.label
        );
        Alert::new(Name::InstancesDiverged, message, advice).about([member.id])
    });
    conflicts.chain(late).collect()
}
