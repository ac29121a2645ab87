"""PSS/E, CGMES, XIIDM and UCTE grids, through pypowsybl. Nothing else imports that."""
