//! What `mpirun`, Slurm and other launchers tell a process about the others that they started.

/// The variables of the environment, by name.
pub(crate) struct Launch<F>(F);

impl Launch<fn(&str) -> Option<String>> {
    pub(crate) fn current() -> Self {
        Self(|name| std::env::var(name).ok())
    }
}

impl<F: Fn(&str) -> Option<String>> Launch<F> {
    fn first(&self, names: &[&'static str]) -> Option<(&'static str, usize)> {
        names.iter().find_map(|&name| Some((name, self.0(name)?.parse().ok()?)))
    }

    /// How many processes were started together, and the variable that says so.
    pub(super) fn size(&self) -> Option<(&'static str, usize)> {
        // A batch script is told all tasks of its job, although it runs alone.
        let is_script = self.0("SLURM_JOB_ID").is_some() && self.first(&["SLURM_STEP_ID", "SLURM_STEPID"]).is_none();
        let is_task = self.first(&["SLURM_PROCID"]).is_some_and(|(_, rank)| rank > 0 || !is_script);
        let of_job = || self.first(&["SLURM_NTASKS"]).filter(|_| is_task);
        self.first(&["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]).or_else(of_job)
    }

    /// The variable by which this process is, or may be, one of several. PMIx does not tell their number.
    pub(super) fn company(&self) -> Option<&'static str> {
        match self.size() {
            Some((name, size)) => (size > 1).then_some(name),
            None => self.first(&["PMIX_RANK"]).map(|(name, _)| name),
        }
    }

    /// The device of this process's rank on its machine, or the only one that it is shown.
    pub(crate) fn own_device<D, E>(&self, open: impl Fn(usize) -> Result<D, E>) -> Result<D, E> {
        let rank =
            self.first(&["MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"]).map_or(0, |(_, rank)| rank);
        open(rank).or_else(|error| if rank > 0 && open(1).is_err() { open(0) } else { Err(error) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(variables: &'static str) -> Launch<impl Fn(&str) -> Option<String>> {
        Launch(move |name: &str| {
            variables.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        })
    }

    #[test]
    fn a_process_knows_when_it_is_one_of_several() {
        for (variables, company) in [
            ("", None),
            ("PMI_SIZE=1 SLURM_STEP_NUM_TASKS=2", None),
            ("PMIX_RANK=0", Some("PMIX_RANK")),
            ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=4 SLURM_PROCID=0", None),
            ("SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0", None),
            ("SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_ID=0", Some("SLURM_NTASKS")),
            ("SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", Some("SLURM_STEP_NUM_TASKS")),
        ] {
            assert_eq!(launch(variables).company(), company, "{variables}");
        }
    }

    #[test]
    fn a_rank_takes_its_own_gpu_or_the_only_one() {
        for (variables, shown, taken) in [
            ("", 4, Ok(0)),
            ("SLURM_LOCALID=2", 4, Ok(2)),
            ("SLURM_LOCALID=2", 1, Ok(0)),
            ("MPI_LOCALRANKID=2", 2, Err(2)),
        ] {
            assert_eq!(
                launch(variables).own_device(|number| if number < shown { Ok(number) } else { Err(number) }),
                taken
            );
        }
    }
}
