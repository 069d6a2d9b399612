from patchwire.server._command import serve

serve()
