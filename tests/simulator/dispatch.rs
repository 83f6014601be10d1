//! Hands a message to the storage by its name, as `vshard.storage._call` does.

use std::any::Any;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::LazyLock;

use vshard::protocol::error::Result;
use vshard::protocol::network::Session;
use vshard::protocol::wire::Command;
use vshard::storage::serve::{Served, Visitor, each_command};

use crate::process::Storage;

type Answer = Pin<Box<dyn Future<Output = Result<Box<dyn Any>>>>>;
type Server = fn(Rc<Storage>, Box<dyn Any>, Session) -> Answer;

#[derive(Default)]
struct Table(BTreeMap<&'static str, Server>);

impl Visitor for Table {
    fn visit<C: Served>(&mut self) {
        self.0.insert(C::NAME, |storage, command, session| {
            let command = command.downcast::<C>().expect("its name tells its type");
            Box::pin(async move { Ok(Box::new(command.serve(&storage, session).await?) as _) })
        });
    }
}

pub async fn serve<C: Command>(
    storage: Rc<Storage>,
    command: C,
    session: Session,
) -> Result<C::Answer> {
    static TABLE: LazyLock<Table> = LazyLock::new(|| {
        let mut table = Table::default();
        each_command(&mut table);
        table
    });
    let answer = TABLE.0[C::NAME](storage, Box::new(command), session).await?;
    Ok(*answer.downcast().expect("its name tells its type"))
}
