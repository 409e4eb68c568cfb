"""Whether new replicas of a stage are on their way, which decides how long a request waits for one."""

from omni_head.fleet.status import Launch, describe_failure


class Supply:
    def __init__(self, grows_on_demand: bool) -> None:
        self.grows_on_demand = grows_on_demand
        """An autoscaler starts a replica when a request finds none."""
        self.is_launched = False
        """A launcher replaces each replica that leaves."""
        self.launches: tuple[Launch, ...] = ()
        self.starting_seen_at = float("-inf")
        """The last time at which a replica was on its way."""
        self.load_error: str | None = None

    def set_launches(self, launches: tuple[Launch, ...], is_launched: bool) -> None:
        self.launches, self.is_launched = launches, is_launched

    def set_grows_on_demand(self, grows: bool) -> None:
        self.grows_on_demand = grows

    def set_load_error(self, error: str | None) -> None:
        """Why a replica failed to load, whoever started it. None once another is up."""
        self.load_error = error

    def tick(self, now: float, *, has_replica_up: bool, has_replica_loading: bool) -> None:
        is_launching = any(launch.retry_at is None for launch in self.launches)
        if has_replica_loading or is_launching or (self.grows_on_demand and not has_replica_up):
            self.starting_seen_at = now

    def last_failure(self, now: float) -> str | None:
        for launch in self.launches:
            if launch.error:
                return describe_failure(launch.error, launch.retry_in_s(now))
        return self.load_error
