from twinpool.cluster.controller import Controller, GiveUp, Start, Stop

SAME = {"dtype": "bfloat16"}


def whole_cluster():
    controller = Controller({"prefill": 1, "decode": 1})
    for action in controller.reconcile(0):
        controller.on_ready(action.worker_id, "address", SAME, 0)
    return controller


def test_each_pool_is_started_once_at_its_size():
    controller = Controller({"prefill": 1, "decode": 2})
    starts = [Start("w1", "prefill"), Start("w2", "decode"), Start("w3", "decode")]
    assert (controller.reconcile(0), controller.reconcile(1)) == (starts, [])
    controller.on_ready("w2", "address", SAME, 2)
    assert [each.state for each in controller.workers.values()] == ["starting", "ready", "starting"]


def test_a_failure_among_the_first_workers_ends_the_cluster():
    controller = Controller({"prefill": 1, "decode": 1})
    controller.reconcile(0)
    controller.on_ready("w1", "address", SAME, 1)
    controller.on_ready("w2", "address", {"dtype": "float16"}, 1)
    [action] = controller.reconcile(1)
    assert isinstance(action, GiveUp)
    assert action.reason.endswith("dtype differs: 'bfloat16' and 'float16'")


def test_a_dead_worker_is_replaced_at_once():
    controller = whole_cluster()
    controller.on_ended("w2", "it died", 5)
    assert controller.reconcile(5) == [Stop("w2", "it died"), Start("w3", "decode")]


def test_replacements_that_keep_failing_are_tried_less_and_less_often():
    controller, started_at = whole_cluster(), []
    controller.on_ended("w2", "it died", 0)
    for now in range(200):
        for action in controller.reconcile(now):
            if isinstance(action, Start):
                started_at.append(now)
                controller.on_ready(action.worker_id, "address", SAME, now)
                controller.on_ended(action.worker_id, "it died", now)
    assert started_at == [0, 1, 3, 7, 15, 31, 63, 123, 183]

    [start] = controller.reconcile(243)
    controller.on_ready(start.worker_id, "address", SAME, 243)
    controller.on_ended(start.worker_id, "it died after a good while", 400)
    assert isinstance(controller.reconcile(400)[-1], Start)
