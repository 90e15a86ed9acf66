"""A server for the browser tests only: it has no authentication."""

from tempfile import mkdtemp

from jupyterlab.galata import configure_jupyter_server

c = get_config()  # noqa: F821 (Jupyter defines it)
configure_jupyter_server(c)
c.ServerApp.ip = "127.0.0.1"
c.ServerApp.allow_root = True
c.LabApp.user_settings_dir = mkdtemp(prefix="galata-settings-")
c.LabApp.news_url = None
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.LabApp.extension_manager = "readonly"
# Asking whether JupyterLab needs building takes the server a second for each page.
c.ServerApp.tornado_settings = {"page_config_data": {"buildAvailable": False, "buildCheck": False}}
c.KernelRestarter.time_to_dead = 0.3
c.NotebookNotary.db_file = ":memory:"
