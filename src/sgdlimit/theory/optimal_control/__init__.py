"""The schedules that make a measure of the ODE's last state least."""
