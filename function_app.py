"""The Azure Functions app. It registers the blueprints and nothing else."""

import azure.durable_functions as df

from activities import steps
from activities import watchdog as watchdog_activity
from orchestrators import estimate, search, training, watchdog
from triggers import control, dashboard, estimates, maintenance, openapi, results, runs, uploads

app = df.DFApp()
for routes in (runs, control, results, uploads, estimates, maintenance, openapi, dashboard):
    app.register_functions(routes.blueprint)
app.register_functions(training.blueprint)
app.register_functions(search.blueprint)
app.register_functions(estimate.blueprint)
app.register_functions(steps.blueprint)
app.register_functions(watchdog.blueprint)
app.register_functions(watchdog_activity.blueprint)
