"""Which workers and routers should exist. Nothing here touches Ray, a socket or a clock."""
