//! Starts all ranks from one state.

use super::Run;
use crate::error::{Error, Result};
use crate::model::LoraModel;

impl<M: LoraModel + ?Sized> Run<'_, '_, '_, M> {
    /// Gives every rank the state of rank 0, so that they need share neither a disk nor a random generator.
    pub(super) fn follow_first_rank(&mut self) -> Result<()> {
        let cluster = &self.trainer.cluster;
        let mut own = self.identity.clone();
        self.trainer.add_for_ranks(&mut own, self.plan.total_steps);
        self.parameters.iter().for_each(|each| own.set(&each.name, format_args!("{:?}", each.var.dims())));
        let changes = own.changes_from(&cluster.broadcast_value(0, &own)?);
        cluster.agree(changes.map_or(Ok(()), |it| Err(Error::invalid(format!("compared with rank 0, {it}")))))?;

        let updates: Vec<usize> = self.parameters.iter().map(|parameter| parameter.updates).collect();
        let (progress, saved_step, updates) =
            cluster.broadcast_value(0, &(self.progress.clone(), self.saved_step, updates))?;
        (self.progress, self.saved_step) = (progress, saved_step);
        for (parameter, updates) in self.parameters.iter_mut().zip(updates) {
            let mut values = cluster.agree(parameter.values())?;
            let [first, second] =
                parameter.moments.clone().map(|moment| cluster.agree(moment.into_values().map_err(Into::into)));
            let (mut first, mut second) = (first?, second?);
            for part in [&mut values, &mut first, &mut second, &mut parameter.best] {
                cluster.broadcast(0, part);
            }
            parameter.updates = updates;
            cluster.agree(parameter.set_values(values).and_then(|()| parameter.set_moments([first, second])))?;
        }
        Ok(())
    }
}
