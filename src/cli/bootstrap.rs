//! `vshard bootstrap`: creates a new cluster's buckets, as a router would.

use std::time::Duration;

use serde_json::json;
use vshard::config::Config;
use vshard::protocol::error::Code;
use vshard::protocol::network::Network;
use vshard::protocol::wait::Wait;
use vshard::router::bootstrap::bootstrap;
use vshard::runtime::survey::{self, block_on};
use vshard::status::alert::counted;
use vshard::status::scene::Scene;

use crate::commands::{Failure, LOOK, Outcome, Output, check_roster};
use crate::file::Source;
use crate::masters::Masters;

const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Whether it has created buckets.
async fn create(config: &Config, timeout: Duration) -> Result<bool, Failure> {
    let masters = Masters::new(config);
    let deadline = masters.after(timeout);
    // A cluster that has just been started has yet to elect its masters.
    for id in config.sharding.keys() {
        let link = masters.connect(id, None, deadline).await;
        link.map_err(|error| Failure::Unanswered(masters.describe(&error)))?;
    }
    let survey = survey::survey_with_sizes(config, LOOK.min(timeout), None).await;
    check_roster(&Scene::new(config, &survey))?;
    loop {
        match bootstrap(&masters, config, timeout, None).await {
            Ok(_) => return Ok(true),
            Err(error) if error.code() == Code::NonEmpty => return Ok(false),
            Err(error) if error.code() == Code::MasterNotSynced && masters.now() < deadline => {
                masters.sleep(RETRY_PAUSE).await;
            }
            Err(error) => {
                let cause = masters.describe(&error);
                return Err(Failure::Refused(format!(
                    "{cause}. Running the command again is safe"
                )));
            }
        }
    }
}

pub fn run(
    source: &Source,
    timeout: Duration,
    if_not_bootstrapped: bool,
    output: &Output,
) -> Result<Outcome, Failure> {
    let config = source.load(None)?.config;
    let is_created = block_on(create(&config, timeout))??;
    output.show(
        &json!({ "is_created": is_created, "bucket_count": config.bucket_count }),
        |page| {
            page.text(match is_created {
                true => format!(
                    "Created {} on {}.",
                    counted(config.bucket_count, "bucket"),
                    counted(config.sharding.len() as u64, "replicaset")
                ),
                false => "The cluster is already bootstrapped, and nothing was changed.".to_owned(),
            });
        },
    )?;
    Ok(if is_created || if_not_bootstrapped { Outcome::Well } else { Outcome::Problem })
}
